"""Reads the figures of `benches/sync`, and says which of its targets are met."""

import json
import sys


def main() -> None:
    lines = [json.loads(line) for line in sys.stdin]
    figures = {
        line["workload"].removeprefix("sync_"): float(line["value"])
        for line in lines
        if line["system"] != "ray"
    }
    for link in ("fast", "1gbit"):
        of = {
            name.removesuffix(f"_{link}"): value
            for name, value in figures.items()
            if name.endswith(link)
        }
        limits = [
            (
                "1% changed: % of the model on the wire",
                100 * of["1pct_wire"] / of["model"],
                3.0,
            ),
            ("1% changed: pause / memcpy", of["1pct_pause"] / of["memcpy"], 0.5),
            ("all changed: time / plain transfer", of["all"] / of["full"], 1.1),
            ("nothing changed: KB on the wire", of["none_wire"] / 1000, 100.0),
            ("4 trainers, 8 nodes: copies sent", of["1pct_4_to_8_sent"], 1.2),
        ]
        if link == "1gbit":
            limits.append(
                ("1% changed: time / full sync", of["1pct"] / of["full"], 1 / 15)
            )
        for name, value, limit in limits:
            verdict = "met" if value <= limit else "MISSED"
            print(f"{link:5}  {name:40} {value:8.3f}  at most {limit:<7.3g} {verdict}")


if __name__ == "__main__":
    main()
