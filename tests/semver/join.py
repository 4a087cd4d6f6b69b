"""Prints a crate's rustdoc JSON, with the items of other crates as its own.

Usage: join.py ROOT.json OTHER.json...

Each file numbers its items by itself, and names another crate's item by its path. So
every item gets a new number, and a path leads to the item where it is defined. Only
what the root re-exports is then in reach, and so only that counts as its API.
"""

import json
import sys
from pathlib import Path
from typing import Any

# A number under one of these keys, alone or in a list, is an item's.
ID_KEYS = {"id", "items", "impls", "implementations", "fields", "tuple", "variants"}


def name_of(crate: Any) -> str:
    return str(crate["index"][str(crate["root"])]["name"])


class Joined:
    def __init__(self, crates: list[Any]) -> None:
        self.own = {name_of(crate) for crate in crates}
        self.ids: dict[tuple[str, int], int] = {}
        self.definitions: dict[tuple[str, ...], tuple[str, int]] = {}
        self.external: dict[str, Any] = {}
        self.crate_ids: dict[str, int] = dict.fromkeys(self.own, 0)
        for crate in crates:
            for old, summary in crate["paths"].items():
                if summary["crate_id"] == 0:
                    path = (summary["kind"], *summary["path"])
                    self.definitions[path] = (name_of(crate), int(old))

    def id(self, crate: Any, old: int) -> int:
        key = (name_of(crate), old)
        summary = crate["paths"].get(str(old))
        if summary and summary["crate_id"] != 0:
            key = self.definitions.get((summary["kind"], *summary["path"]), key)
        return self.ids.setdefault(key, len(self.ids))

    def crate_id(self, crate: Any, old: int) -> int:
        if old == 0:
            return 0
        external = crate["external_crates"][str(old)]
        new = self.crate_ids.setdefault(external["name"], len(self.crate_ids))
        if new != 0:
            self.external[str(new)] = external
        return new

    def renumber(self, crate: Any, value: Any, key: str = "") -> Any:
        if key == "links":
            return {}
        if isinstance(value, dict):
            return {k: self.renumber(crate, each, k) for k, each in value.items()}
        if isinstance(value, list):
            return [self.renumber(crate, each, key) for each in value]
        if type(value) is int and key in ID_KEYS:
            return self.id(crate, value)
        if key == "crate_id":
            return self.crate_id(crate, value)
        return value

    def table(self, crates: list[Any], name: str) -> dict[str, Any]:
        """Joins their `index` or their `paths`. An item's own crate says the most."""
        table: dict[str, Any] = {}
        for crate in crates:
            for old, entry in crate[name].items():
                new = str(self.id(crate, int(old)))
                if entry["crate_id"] == 0 or new not in table:
                    table[new] = self.renumber(crate, entry)
        return table


def attach_impls(index: dict[str, Any], crates: list[Any], joined: Joined) -> None:
    """Lists with each type the impls that other crates have written for it."""
    for crate in crates:
        for old, item in crate["index"].items():
            impl = item["inner"].get("impl")
            if not impl or item["crate_id"] != 0 or "resolved_path" not in impl["for"]:
                continue
            new = joined.id(crate, int(old))
            subject = joined.id(crate, impl["for"]["resolved_path"]["id"])
            for inner in index.get(str(subject), {}).get("inner", {}).values():
                if "impls" in inner and new not in inner["impls"]:
                    inner["impls"].append(new)


def main() -> None:
    crates = [json.loads(Path(f).read_text()) for f in dict.fromkeys(sys.argv[1:])]
    root, joined = crates[0], Joined(crates)
    index, paths = joined.table(crates, "index"), joined.table(crates, "paths")
    attach_impls(index, crates, joined)
    # The other crates become private modules.
    for crate in crates[1:]:
        module = index[str(joined.id(crate, crate["root"]))]
        module["visibility"] = "crate"
        module["inner"]["module"]["is_crate"] = False
    whole = {
        "root": joined.id(root, root["root"]),
        "index": index,
        "paths": paths,
        "external_crates": joined.external,
    }
    json.dump(root | whole, sys.stdout)


if __name__ == "__main__":
    main()
