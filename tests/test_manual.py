"""The README's code runs, and the manual's links and tables are current."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    x = names["batches"][1].to(names["device"], names["dtype"])
    with torch.no_grad():
        got, wanted = (names[name](x).float() for name in ("fast", "model"))
    # A random network's outputs are small and much alike, so the yardstick is how far they differ.
    assert (got - wanted).norm() < 0.2 * (wanted - wanted.mean(0)).norm()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_own_call_has_a_column_only_where_it_was_measured():
    table = runpy.run_path(str(ROOT / "benchmarks" / "publish.py"))["table"]
    result = {"speedup": 2.0, "microseconds": 1.0, "dense_microseconds": 2.0}
    row = {"name": "model/a", "case": "a", "result": result}
    assert table([row]).endswith("| **2.00** |\n")
    header, _, without, measured = table(
        [row, {**row, "result": {**result, "call_speedup": 1.5}}]
    ).splitlines()
    assert header.endswith("| Speed-up | Own call |")
    assert without.endswith("| **2.00** |  |")
    assert measured.endswith("| **2.00** | 1.50 |")


def test_the_tables_are_those_of_the_results():
    script = runpy.run_path(str(ROOT / "benchmarks" / "publish.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert script["rewritten"](page, script["read_rows"]()) == page
