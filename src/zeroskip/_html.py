"""A report's parts as HTML that needs no script, font or network. Every piece of text is escaped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape
from typing import Any

from rich.table import Table
from rich.text import Text

# Colours are translucent, so that they suit a light and a dark notebook alike.
STYLE = """
.zeroskip { font: 14px/1.45 system-ui, sans-serif; }
.zeroskip p { margin: .35em 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.zeroskip .scroll { overflow-x: auto; margin: .6em 0; }
.zeroskip table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
.zeroskip th, .zeroskip td { padding: .2em .7em; text-align: left; white-space: nowrap; }
.zeroskip th { border-bottom: 2px solid #8888; }
.zeroskip td { border-bottom: 1px solid #8883; }
.zeroskip td.prose { white-space: normal; min-width: 16em; }
.zeroskip .right { text-align: right; }
.zeroskip td.bar {
  min-width: 7em; background: linear-gradient(90deg, #3b82f655 var(--share), transparent 0);
}
.zeroskip .bold { font-weight: 600; }
.zeroskip p.red, .zeroskip p.yellow { padding: .5em .8em; border-left: 4px solid; }
.zeroskip .red { background: #dc262618; border-color: #dc2626 !important; }
.zeroskip .yellow { background: #d9770618; border-color: #d97706 !important; }
.zeroskip svg { display: block; width: 900px; font-size: 12px; fill: currentColor; }
.zeroskip svg .over { fill: #dc262612; }
.zeroskip svg .grid { stroke: #8883; }
.zeroskip svg .budget { stroke: #e5484d; stroke-width: 1.5; stroke-dasharray: 6 4; }
.zeroskip svg .leader { fill: none; stroke: #888a; stroke-dasharray: 1 3; }
.zeroskip svg .interval, .zeroskip svg .mark { stroke: var(--ink); stroke-width: 2; fill: var(--ink); }
.zeroskip svg .within { --ink: #3b82f6; }
.zeroskip svg .chosen { --ink: #16a34a; font-weight: 700; }
.zeroskip svg .beyond { --ink: #888; }
.zeroskip svg .beyond .mark { fill: none; }
"""
_CLASSES = ("bold", "red", "yellow")
_LONGEST_UNBROKEN_CELL = 32


class Bar(Text):
    """A table's cell. HTML draws a bar behind it, over this share of its width."""

    def __init__(self, text: str, share: float) -> None:
        super().__init__(text)
        self.share = share


@dataclass
class Drawing:
    """A part of a report that only HTML shows. Whoever makes the SVG escapes its text."""

    svg: str
    caption: str

    def __rich_console__(self, *_: object) -> Iterator[Text]:
        return iter(())


def in_notebook(parts: Iterable[Any]) -> str:
    # The further classes keep MathJax from reading a name's dollar signs.
    return f'<style>{STYLE}</style><div class="zeroskip tex2jax_ignore mathjax_ignore">{render(parts)}</div>'


def render(parts: Iterable[Table | Text | Drawing]) -> str:
    return "\n".join(_part(part) for part in parts if part)


def _part(part: Table | Text | Drawing) -> str:
    if isinstance(part, Drawing):
        return f'<div class="scroll">{part.svg}</div>{_tag("p", Text(part.caption))}'
    return _table(part) if isinstance(part, Table) else _tag("p", part)


def _table(table: Table) -> str:
    columns: list[Any] = table.columns
    sides = [["right"] if column.justify == "right" else [] for column in columns]

    def row(tag: str, cells: Iterable[Text]) -> str:
        return "".join(_tag(tag, cell, *side, *_kind(cell)) for cell, side in zip(cells, sides, strict=True))

    head = row("th", [column.header for column in columns])
    rows = zip(*(column.cells for column in columns), strict=True)
    body = "".join(f"<tr>{row('td', cells)}</tr>\n" for cells in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>'


def _kind(cell: Text) -> list[str]:
    if isinstance(cell, Bar):
        return ["bar"]
    return ["prose"] if len(cell) > _LONGEST_UNBROKEN_CELL and " " in cell.plain else []


def _tag(tag: str, text: Text, *classes: str) -> str:
    names = [*classes, *(name for name in str(text.style).split() if name in _CLASSES)]
    share = f' style="--share: {text.share:.0%}"' if isinstance(text, Bar) else ""
    attributes = f' class="{" ".join(names)}"{share}' if names else ""
    return f"<{tag}{attributes}>{escape(text.plain)}</{tag}>"
