"""What every report shares: it prints well in a terminal, in a log and in a notebook, and becomes a dict."""

import dataclasses
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from zeroskip._html import Drawing, in_notebook

TEXT_WIDTH = 140
_LONGEST_WHOLE_NAME = 44
# Control codes, the marks that reverse the direction of text, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Report:
    """The base of a report. Subclass it as a `@dataclass(repr=False)` and write `parts`."""

    def parts(self) -> Iterable[RenderableType]:
        """What is shown, top to bottom. A string is plain text, never markup."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values that `json.dumps` takes. A number that is not finite becomes None."""
        return _fields(self)

    def __rich__(self) -> Group:
        return Group(*flattened(self.parts()))

    def __repr__(self) -> str:
        console = Console(file=io.StringIO(), width=TEXT_WIDTH, record=True, force_jupyter=False)
        console.print(self)
        return "\n".join(line.rstrip() for line in console.export_text().splitlines())

    def _repr_html_(self) -> str:
        return in_notebook(flattened(self.parts()))


def flattened(parts: Iterable[Any]) -> Iterator[Table | Text | Drawing]:
    """With every report among them replaced by its own parts."""
    for part in parts:
        if isinstance(part, Report):
            yield from flattened(part.parts())
        else:
            yield _as_text(part) if isinstance(part, str | Text) else part


def printable(text: str) -> str:
    """A name comes from a file, and must not be able to steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, right: Iterable[str] = ()
) -> Table:
    """A table of plain text, so that a name like `blocks[0]` survives. `right` names the numeric columns."""
    numeric = set(right)
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(Text(header), justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(_as_text, [*row, *[""] * (len(headers) - len(row))]))
    # So that prose wraps before a name is cut in two.
    names: Any = result.columns[0]
    names.no_wrap = all(len(cell) <= _LONGEST_WHOLE_NAME and " " not in cell.plain for cell in names.cells)
    return result


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_microseconds(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"


def _as_text(text: str | Text) -> Text:
    if isinstance(text, str):
        return Text(printable(text))
    return Text(printable(text.plain), text.style) if _UNPRINTABLE.search(text.plain) else text


def _fields(record: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(record) if not field.name.startswith("_")]
    return {name: _plain(getattr(record, name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, Report):
        return value.to_dict()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # A record with a name of its own, such as a pattern, is given by that name.
    if dataclasses.is_dataclass(value) and "__str__" not in vars(type(value)):
        return _fields(value)
    return str(value)
