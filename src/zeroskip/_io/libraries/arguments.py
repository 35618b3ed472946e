"""Checks of the arguments that a file passes to a library, made before the library sees them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from zeroskip._errors import ZeroskipError

LABELS = ("id2label", "label2id", "label_names")
"""These hold the user's own words."""

# Libraries make lists of such lengths in Python, before any module that could be counted.
_COUNT = re.compile(r"(layers?|depths?|blocks?|stages|labels|levels|groups|repeats?|types)$")
_LARGEST_COUNT = 2**16


def refused(key: str, value: Any, why: str = "a file may not ask for") -> ZeroskipError:
    return ZeroskipError(f"its architecture has {key:.80}={value!r:.80}, which {why}.")


def check_plain(arguments: Mapping[str, Any], allowed: Collection[str]) -> None:
    """A string must be a single word, and so no path, address or dotted name."""
    for key, value in arguments.items():
        is_word = isinstance(value, str) and re.fullmatch(r"\w*", value)
        if key not in allowed or not (is_word or is_numeric(value)):
            raise refused(key, value)


def is_numeric(value: Any) -> bool:
    """None, a truth value or a number, or lists of those."""
    if type(value) in (list, tuple):
        return all(map(is_numeric, value))
    return value is None or type(value) in (bool, int, float)


def with_tuples(value: Any) -> Any:
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def check_sizes(value: Any, key: str = "") -> None:
    if isinstance(value, Mapping):
        for name in value.keys() - LABELS:
            check_sizes(value[name], name)
    elif isinstance(value, list):
        for item in value:
            check_sizes(item, key)
    elif isinstance(value, int | float) and value > _LARGEST_COUNT and _COUNT.search(key):
        raise refused(key, value)
