"""Which columns of a table hold the text and the label."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zeroskip._cli.inputs.dataset import Reading
from zeroskip._errors import ZeroskipError

# In each list of names, a later group counts only where the table has none of an earlier one.
_TEXTS = ("text sentence", "review content tweet comment message body document phrase")
_LABELS = ("label labels goldlabel", "class target sentiment category intent isduplicate quality")
_PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("texta", "textb"),
    ("1string", "2string"),
)
_ROW_NUMBERS = ("", "id", "idx", "index", "unnamed0")


class Columns(NamedTuple):
    texts: list[int]
    label: int | None


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def known_columns(cells: Sequence[str], reading: Reading) -> int:
    """How many of the cells are names that a header would have."""
    given = map(column_key, (*reading.text_columns, reading.label_column or ""))
    known = {*" ".join((*_TEXTS, *_LABELS)).split(), *(name for pair in _PAIRS for name in pair), *given}
    return len({column_key(cell) for cell in cells} & known - {""})


def choose_columns(path: Path, header: Sequence[str], reading: Reading) -> Columns:
    keys = [column_key(name) for name in header]
    listed = ", ".join(repr(name[:40]) for name in header[:12] if name)

    def unclear(cause: str, flag: str) -> ZeroskipError:
        other = ", or pass --no-labels" * (flag == "--label-column")
        return ZeroskipError(
            f"{path} has {cause}. Its columns are {listed}. Name one with {flag}{other}. If the first row "
            "is no header, give the columns by number, from 1."
        )

    def find(groups: Sequence[str], flag: str, taken: Sequence[int | None] = ()) -> int | None:
        for group in groups:
            found = [at for at, key in enumerate(keys) if key in group.split() and at not in taken]
            if len(found) > 1:
                raise unclear(f"{len(found)} columns that could be meant", flag)
            if found:
                return found[0]
        return None

    def named(name: str, flag: str) -> int:
        if (at := find([column_key(name)], flag)) is None:
            raise unclear(f"no column {name!r}", flag)
        return at

    texts = [named(name, "--text-column") for name in reading.text_columns]
    label = None
    if reading.label_column is not None:
        label = named(reading.label_column, "--label-column")
    elif reading.wants_labels:
        label = find(_LABELS, "--label-column", texts)
    rest = [at for at, key in enumerate(keys) if key not in _ROW_NUMBERS and at != label]
    if not texts:
        pair = next((pair for pair in _PAIRS if set(pair) <= set(keys)), ())
        texts = [named(name, "--text-column") for name in pair]
    if not texts:
        if (text := find(_TEXTS, "--text-column", [label])) is None and (label is None or len(rest) != 1):
            raise unclear("no column that is clearly the text", "--text-column")
        texts = rest if text is None else [text]
    if len(texts) > 2 or label in texts:
        raise ZeroskipError("give --text-column once, or twice for pairs, and another column as the label.")
    if label is None and reading.wants_labels and set(rest) - set(texts):
        raise unclear("no column that is clearly the label", "--label-column")
    return Columns(texts, label if reading.wants_labels else None)
