"""A search's recipes as an SVG plot: speed-up against drop, with the budget as a line."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from zeroskip._html import Drawing
from zeroskip._report import format_bytes, printable

if TYPE_CHECKING:
    from zeroskip._optimize.report import Recipe, SearchReport

_WIDTH, _LEFT, _RIGHT, _TOP, _BELOW = 900, 56, 520, 28, 48
_LEAST_HEIGHT, _LABEL_HEIGHT, _LONGEST_NAME = 280, 36, 52
# One ruined recipe would squeeze the others into a line, so the axis ends this many budgets out.
_REACH = 5
_LARGEST = 1e12


class _Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        """What lies outside is put at the edge, and NaN at the far one."""
        share = 1 if math.isnan(value) else min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        power = 10 ** math.floor(math.log10((self.high - self.low) / 7))
        step = next(power * x for x in (1, 2, 5, 10, 20) if power * x * 7 >= self.high - self.low)
        return [at * step for at in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def recipe_plot(search: "SearchReport") -> Drawing:
    bottom = _TOP + max(_LEAST_HEIGHT, _LABEL_HEIGHT * len(search.recipes))
    fastest = max(1, *_finite([1, *(recipe.speedup for recipe in search.recipes)]))
    across, up = _drop_axis(search), _Axis(0, 1.1 * fastest, bottom, _TOP)
    recipes = sorted(search.recipes, key=lambda recipe: up.place(recipe.speedup))
    lines = _spread([up.place(recipe.speedup) for recipe in recipes], bottom)
    shapes = [
        *_frame(search, across, up),
        *(_mark(x, x is search.chosen, across, up, line) for x, line in zip(recipes, lines, strict=True)),
    ]
    return Drawing(
        f'<svg viewBox="0 0 {_WIDTH} {bottom + _BELOW}" role="img" '
        f'aria-label="The speed-up of each recipe against its drop">{"".join(shapes)}</svg>',
        "Each line is the interval of a drop. A hollow mark was not judged to be within the budget, and an "
        "arrow lies off the scale.",
    )


def _finite(values: Sequence[float]) -> list[float]:
    return [value for value in values if abs(value) < _LARGEST]


def _drop_axis(search: "SearchReport") -> _Axis:
    def drops(recipe: "Recipe") -> list[float]:
        return _finite([0, recipe.score.drop, *(recipe.score.interval or ())])

    shown = [*_finite([search.max_drop]), *drops(search.chosen)]
    reach = _REACH * max(map(abs, shown)) or math.inf
    shown += [min(max(x, -reach), reach) for recipe in search.recipes for x in drops(recipe)]
    margin = 0.06 * span if (span := max(shown) - min(shown)) > 1 / _LARGEST else 1
    return _Axis(min(shown) - margin, max(shown) + margin, _LEFT, _RIGHT)


def _spread(wanted: list[float], bottom: float) -> list[float]:
    """Rising heights, moved apart so that no two labels overlap."""
    lines: list[float] = []
    for index, height in enumerate(wanted):
        lowest = bottom - _LABEL_HEIGHT * (len(wanted) - 1 - index)
        lines.append(min(max(height, lines[-1] + _LABEL_HEIGHT if lines else _TOP), lowest))
    return lines


def _frame(search: "SearchReport", across: _Axis, up: _Axis) -> Iterator[str]:
    budget, bottom, score = across.place(search.max_drop), up.start, search.chosen.score
    yield f'<path class="over" d="M{budget} {_TOP}H{_RIGHT}V{bottom}H{budget}"/>'
    for tick in across.ticks():
        yield f'<path class="grid" d="M{across.place(tick)} {_TOP}V{bottom}"/>'
        yield _text(across.place(tick), bottom + 18, f"{tick:g}", "middle")
    for tick in up.ticks():
        yield f'<path class="grid" d="M{_LEFT} {up.place(tick)}H{_RIGHT}"/>'
        yield _text(_LEFT - 6, up.place(tick) + 4, f"{tick:g}x", "end")
    yield f'<path class="budget" d="M{budget} {_TOP - 4}V{bottom}"/>'
    yield _text(budget, _TOP - 10, f"budget {search.max_drop:g}", "middle")
    unit = f", in {score.unit}" * bool(score.unit)
    yield _text((_LEFT + _RIGHT) / 2, bottom + 40, f"Drop in {score.name}{unit}", "middle")
    title = _text(-(_TOP + bottom) / 2, 12, "Speed-up over the model as given", "middle")
    yield f'<g transform="rotate(-90)">{title}</g>'


def _mark(recipe: "Recipe", is_chosen: bool, across: _Axis, up: _Axis, line: float) -> str:
    drop, name = recipe.score.drop, recipe.name
    x, y = across.place(drop), up.place(recipe.speedup)
    shapes = [f"<title>{escape(printable(f'{name}: {recipe.outcome}'))}</title>"]
    if math.isfinite(recipe.speedup):
        shapes.append(f'<path class="leader" d="M{x} {y}H{_RIGHT + 6}L{_RIGHT + 28} {line}"/>')
        if recipe.score.interval and not any(map(math.isnan, recipe.score.interval)):
            low, high = map(across.place, recipe.score.interval)
            shapes.append(f'<path class="interval" d="M{low} {y}H{high}"/>')
        if across.low <= drop <= across.high:
            shapes.append(f'<circle class="mark" cx="{x}" cy="{y}" r="{7 if is_chosen else 4.5}"/>')
        else:
            shapes.append(f'<path class="mark" d="M{x} {y}l{10 if drop < 0 else -10} -5v10z"/>')
    short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}\u2026"
    figures = f"{recipe.speedup:.2f}x, {format_bytes(recipe.bytes)}, drop {drop:.3g}{', chosen' * is_chosen}"
    shapes += [_text(_RIGHT + 34, line - 3, short, "start"), _text(_RIGHT + 34, line + 12, figures, "start")]
    kind = "chosen" if is_chosen else "within" if recipe.is_within_budget else "beyond"
    return f'<g class="{kind}">{"".join(shapes)}</g>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(printable(text))}</text>'
