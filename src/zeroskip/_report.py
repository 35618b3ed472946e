"""What every report shares: it prints well in a terminal, in a log and in a notebook, and becomes a dict."""

import dataclasses
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

TEXT_WIDTH = 140
_HTML = '<pre style="font-family: monospace; line-height: normal; overflow-x: auto">{code}</pre>'


class Report:
    """The base of a report. Subclass it as a `@dataclass(repr=False)` and write `parts`."""

    def parts(self) -> Iterable[RenderableType]:
        """What is shown, top to bottom. A string is plain text, never markup."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values that `json.dumps` takes. A number that is not finite becomes None."""
        return _fields(self)

    def __rich__(self) -> Group:
        return Group(*(Text(part) if isinstance(part, str) else part for part in self.parts()))

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._rendered().export_text().splitlines())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._rendered().export_html(inline_styles=True, code_format=_HTML)

    def _rendered(self) -> Console:
        console = Console(file=io.StringIO(), width=TEXT_WIDTH, record=True, force_jupyter=False)
        console.print(self)
        return console


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, right: Iterable[str] = ()
) -> Table:
    """A table of plain text, so that a name like `blocks[0]` survives. `right` names the numeric columns."""
    numeric = set(right)
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(Text(header), justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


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
