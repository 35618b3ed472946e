"""`--report`: one HTML file that holds everything that it shows."""

import base64
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import RenderableType
from torch import Tensor

from zeroskip._cli.mask_plot import Panel, describe_panels
from zeroskip._cli.output import say
from zeroskip._html import STYLE, render
from zeroskip._report import flattened, printable

PAGE_SUFFIXES = (".html", ".htm")
_PAGE_STYLE = """
:root { color-scheme: light dark; }
body { max-width: 1180px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; overflow-wrap: anywhere; }
h2 { font-size: 1.15em; margin: 1.8em 0 .4em; }
.figures, .masks { display: grid; gap: 1em; margin: 1em 0; }
.figures { grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)); }
.figures div { border: 1px solid #8886; border-radius: 6px; padding: .7em 1em; overflow-wrap: anywhere; }
.figures b { display: block; font-size: 2em; }
.masks { grid-template-columns: repeat(auto-fill, 256px); }
figure { margin: 0; font-size: 12px; overflow-wrap: anywhere; }
img { display: block; width: 256px; height: 256px; image-rendering: pixelated; outline: 1px solid #8886; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PALETTE = bytes.fromhex("f3f7fc 08306b")


class Headline(NamedTuple):
    label: str
    figure: str
    detail: str


def write_page(
    path: Path,
    title: str,
    headlines: Sequence[Headline],
    sections: Mapping[str, Iterable[RenderableType]],
    panels: Sequence[Panel],
) -> None:
    """A section with an empty name gets no heading."""
    cards = (f"<div>{_text(a)}<b>{_text(b)}</b>{_text(c)}</div>" for a, b, c in headlines)
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(title)}</title><style>{STYLE}{_PAGE_STYLE}</style>",
        f'<body class="zeroskip"><h1>{_text(title)}</h1>',
        f'<div class="figures">{"".join(cards)}</div>',
        *(
            (f"<h2>{_text(name)}</h2>" if name else "") + render(flattened(parts))
            for name, parts in sections.items()
        ),
        f"<h2>Masks</h2><p>{_text(describe_panels(panels))}</p>",
        f'<div class="masks">{"".join(map(_picture, panels))}</div></body></html>',
    ]
    path.write_text("\n".join(lines), encoding="utf-8")
    say(f"Wrote {path}.")


def _text(text: str) -> str:
    return escape(printable(text))


def _picture(panel: Panel) -> str:
    source = base64.b64encode(_png(panel.kept)).decode()
    return (
        f'<figure><img alt="The mask of {_text(panel.name)}" src="data:image/png;base64,{source}">'
        f"<figcaption><b>{_text(panel.name)}</b><br>{_text(panel.caption)}</figcaption></figure>\n"
    )


def _png(kept: Tensor) -> bytes:
    """Written here, so that a report needs no plotting library."""
    height, width = kept.shape
    rows = torch.nn.functional.pad(kept.to(torch.uint8), (1, 0))  # Each row starts with its filter: none.
    chunks = {
        b"IHDR": struct.pack(">2I5B", width, height, 8, 3, 0, 0, 0),
        b"PLTE": _PALETTE,
        b"IDAT": zlib.compress(rows.numpy().tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
