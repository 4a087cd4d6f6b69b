"""Label selectors: `VALUE`, `!VALUE`, `in(A, B)` and `!in(A, B)`.

The head knows only the first. For the rest, and for fallbacks, the caller picks a node.
"""

import random
import re
from collections.abc import Mapping
from typing import Any

from . import _native

_WORD = r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?"
_KEY = rf"(?:{_WORD}/)?{_WORD}"
_WANTED = rf"!?(?:{_WORD}|in\( *{_WORD}(?: *, *{_WORD})* *\))|"

Selector = Mapping[str, str]


def check_selector(name: str, selector: Any) -> None:
    if not isinstance(selector, dict):
        raise TypeError(f"{name} is a dict, and not {selector!r}")
    for key, wanted in selector.items():
        if not (re.fullmatch(_KEY, key) and re.fullmatch(_WANTED, wanted)):
            raise ValueError(
                f"{name} cannot have {key!r}: {wanted!r}; after a label's name comes "
                "VALUE, !VALUE, in(A, B) or !in(A, B)"
            )


def check_fallbacks(name: str, fallbacks: Any) -> None:
    if not isinstance(fallbacks, list):
        raise TypeError(f"{name} is a list, and not {fallbacks!r}")
    for fallback in fallbacks:
        if not isinstance(fallback, dict) or list(fallback) != ["label_selector"]:
            raise ValueError(f"each of {name} is a dict with a label_selector alone")
        check_selector(name, fallback["label_selector"])


def is_plain(selector: Selector) -> bool:
    return not any(wanted.startswith(("!", "in(")) for wanted in selector.values())


def _fits(value: str | None, wanted: str) -> bool:
    if wanted.startswith("!"):
        return not _fits(value, wanted[1:])
    return value in (
        re.findall(_WORD, wanted[3:]) if wanted.endswith(")") else [wanted]
    )


def pick_node(selectors: list[Selector], amounts: Mapping[str, float]) -> str:
    """A node that the first possible selector fits, with room now if any has."""

    def has(resources: list[tuple[str, float, float]], now: bool) -> bool:
        room = {name: total - used * now for name, total, used in resources}
        return all(room.get(name, 0) >= amount for name, amount in amounts.items())

    nodes = _native.nodes()
    for selector in selectors:
        for now in (True, False):
            fitting = [
                name
                for name, _, labels, resources in nodes
                if has(resources, now)
                and all(_fits(labels.get(key), it) for key, it in selector.items())
            ]
            if fitting:
                return random.SystemRandom().choice(fitting)
    raise ValueError(
        f"no node has {dict(amounts)} and the labels of any of {selectors}"
    )
