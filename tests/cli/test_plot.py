"""The plot of a search's recipes."""

import math
import random
import re
from xml.etree import ElementTree

from zeroskip._model.scores import Score
from zeroskip._optimize.report import Gains, Recipe, SearchReport


def recipe(name, speedup, drop, interval, budget=1.0):
    score = Score("top-1", 80.0, 80 - drop, drop, interval, drop, None, 400)
    return Recipe(name, None, 0.0, 100.0, speedup, 11_200_000, score, drop <= budget, "slower")


def search(recipes, chosen=0, budget=1.0):
    return SearchReport(budget, "speed", recipes, recipes[chosen], Gains(1, 1, 1), 1.0, 1, 1, None, 1.0, [])


def plot_of(report):
    return ElementTree.fromstring(re.search("<svg.*</svg>", report._repr_html_())[0])


def test_marks_lie_where_their_figures_put_them():
    name = '<script>"&\x1b'
    recipes = [recipe("a", 1, 0, (0, 0)), recipe(name, 3, 0.5, (0, 1)), recipe("c", 2, 2, None)]
    report = search([*recipes, recipe("ruined", 4, 70, (68, 72))], chosen=1)
    plot = plot_of(report)
    first, chosen, over = (plot.find(f"g[@class='{kind}']/circle") for kind in ("within", "chosen", "beyond"))
    (x0, y0), (x1, y1), (x2, y2) = ((float(x.get("cx")), float(x.get("cy"))) for x in (first, chosen, over))
    budget = float(plot.find("path[@class='budget']").get("d")[1:].split()[0])
    assert [round((x - x0) / (budget - x0), 2) for x in (x1, x2)] == [0.5, 2]
    assert round((y0 - y1) / (y0 - y2), 2) == 2
    assert budget - x0 > 50
    assert plot.find("g[@class='chosen']/path[@class='interval']").get("d") == f"M{x0} {y1}H{budget}"
    labels = [text.text for text in plot.iterfind("g[@class='chosen']/text")]
    assert labels == ['<script>"&\\x1b', "3.00x, 11.2 MB, drop 0.5, chosen"]
    assert "interval of a drop" not in str(report)


def test_any_figures_give_a_sound_plot():
    chance, values = random.Random(0), [0.0, 0.0, 1.0, -2.5, 1e-300, 1e300, math.nan, math.inf, -math.inf]
    for _ in range(200):
        figures = [chance.choices(values, k=4) for _ in range(chance.choice((1, 2, 12)))]
        recipes = [recipe("x", speedup, drop, tuple(ends)) for speedup, drop, *ends in figures]
        plot = plot_of(search(recipes, budget=chance.choice((0.0, 1e-300, 1.0, 1e300))))
        assert not re.search("nan|inf", " ".join(x for each in plot.iter() for x in each.attrib.values()))
        lines = [float(text.get("y")) for text in plot.iterfind("g[@class]/text")]
        assert len(lines) == 2 * len(recipes)
        assert all(b - a >= 12 for a, b in zip([0, *lines], lines, strict=False))
        assert lines[-1] < float(plot.get("viewBox").split()[-1])
