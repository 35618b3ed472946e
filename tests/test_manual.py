"""The README's code runs, and the manual's links and tables are current."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from search_cases import dictate_gains

import zeroskip as zs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dictate_gains(monkeypatch, zeros=False)
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    assert {layer.precision for layer in zs.explain(names["fast"]).layers} >= {"int8"}
    assert zs.compare(names["model"], names["fast"], torch.randn(8, 3, 64, 64)).score.drop <= 1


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


def test_each_set_of_the_sweep_has_a_line():
    sweep = runpy.run_path(str(ROOT / "benchmarks" / "publish.py"))["sweep"]
    rows = [
        {"name": name, "result": {"speedup": speedup, "dense_microseconds": 3, "untuned_microseconds": 2}}
        for name, speedup in (("sweep/a/x", 4.0), ("sweep/b/x", 3.0), ("sweep/a/y", 1.0))
    ]
    assert sweep(rows).splitlines()[2:] == [
        "| `sweep/a` | 2 | **2.00** | 1.30 | 1.00 (`y`) | 1.50 |",
        "| `sweep/b` | 1 | **3.00** | 3.00 | 3.00 (`x`) | 1.50 |",
    ]


def test_the_tables_are_those_of_the_results():
    script = runpy.run_path(str(ROOT / "benchmarks" / "publish.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert script["rewritten"](page, script["read_rows"]()) == page
