"""Reports as HTML, and names that look like markup or like a terminal's codes."""

import base64
import io
from collections import OrderedDict
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from command_line import CNN, error, report, small_cnn, succeed
from PIL import Image
from torch import nn

import zeroskip as zs

MARKUP = '<script>alert("&")</script>[red]'
NAME, SHOWN = f"{MARKUP}\x1b[2J", f"{MARKUP}\\x1b[2J"


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.usefixtures("untraced")
def test_the_page_holds_the_figures_and_the_masks(tmp_path):
    flags = "--pattern vector:16 --sparsity 0.75 --goal memory --device cpu --batch 2"
    out, path = tmp_path / "out.safetensors", tmp_path / "out.html"
    found = report("optimize", CNN, flags, "-o", out, "--report", path)
    page = Parsed(path.read_text())
    assert {f"{found['speedup']:.2f}x", "unknown"} <= set(page.texts)
    for layer in found["explanation"]["layers"]:
        assert {layer["name"], layer["kernel"], layer["reason"]} <= set(page.texts)
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 2
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(page.sources[0][22:]))))
    weight = zs.to_dense(zs.load(out, small_cnn))[3].weight
    assert (picture == (weight.permute(0, 2, 3, 1).flatten(1) != 0)[:, :256].numpy()).all()


def test_names_in_a_checkpoint_stay_text(tmp_path):
    checkpoint, path = tmp_path / "<i>.pt", tmp_path / "out.html"
    torch.save({f"{NAME}.weight": torch.eye(8)}, checkpoint)
    assert SHOWN in succeed("inspect", checkpoint, "--report", path, "--plot", tmp_path / "masks.svg")
    assert "\x1b" not in (tmp_path / "masks.svg").read_text()
    page = Parsed(path.read_text())
    assert not page.tags & {"script", "i"}
    assert {SHOWN, str(checkpoint)} <= set(page.texts)
    assert "\x1b" not in error("inspect", tmp_path / "\x1b[2J.pt")


def test_explain_in_a_notebook():
    model = nn.Sequential(OrderedDict({NAME: nn.Linear(32, 32)}))
    zs.prune(model, "2:4", include="*")
    explanation = zs.explain(zs.accelerate(model, torch.randn(4, 32), goal="memory"))
    shown = Parsed(explanation._repr_html_())
    assert "table" in shown.tags
    assert {SHOWN, "2:4", explanation.layers[0].reason} <= set(shown.texts)
    assert SHOWN in str(explanation)


def test_the_pages_name_is_checked_first(tmp_path):
    command = "optimize no_such_module:factory --pattern 2:4 -o"
    assert "must end in .html" in error(command, tmp_path / "out", "--report out.txt")
    assert "both name" in error(command, tmp_path / "a.html", "--report", tmp_path / "a.html")
