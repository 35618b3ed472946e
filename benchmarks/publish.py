"""Rewrites the tables and the plot of docs/benchmarks.md from the suite's files in benchmarks/results.

python benchmarks/publish.py
"""

import json
import re
import statistics
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import compress, pairwise
from pathlib import Path

from zeroskip._bench.rows import ROWS
from zeroskip._bench.suite import mean_and_tenth

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
PLOT = ROOT / "docs" / "speed-against-sparsity.png"

# A block is `<!-- KIND: PATTERN ... -->`, generated lines, and `<!-- end -->`.
BLOCK = re.compile(r"(<!-- (\w+): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
PANELS = {
    "vector": "vector: Linear 4096³",
    "clasp": "clasp: Linear 4096³",
    "two_four": "two_four: Linear 4096³",
    "csr": "csr: Linear",
    "tetris scnn": "tetris, scnn: against float32 cuDNN",
    "ecr": "ecr: zeros in the input",
}


def read_rows():
    rows = {}
    for path in sorted((ROOT / "benchmarks" / "results").glob("*.json")):
        stored = json.loads(path.read_text(encoding="utf-8"))
        for row in stored["rows"]:
            if row["result"] is not None:
                rows[row["name"]] = {"environment": stored["environment"], **row}
    # A table's rows may come from several files, one for each machine.
    places = {row.name: place for place, row in enumerate(ROWS)}
    return dict(sorted(rows.items(), key=lambda item: places.get(item[0], len(places))))


def markdown(header, lines):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *lines])


def table(rows):
    def cells(row):
        result = row["result"]
        speedup = f"**{result['speedup']:.2f}**" + (f" over {result['over']}" if "over" in result else "")
        rivals = [
            f"{name} {result['dense_microseconds'] / time:.2f}"
            for name, time in result.get("rivals", {}).items()
            if not isinstance(time, str)
        ]
        return [
            f"`{row['name']}`",
            row["case"] + (f", {result['layout'].replace('_', '-')}" if "layout" in result else ""),
            *(f"{result[key]:,.1f}" for key in ("microseconds", "dense_microseconds")),
            speedup,
            f"{result['call_speedup']:.2f}" if "call_speedup" in result else "",
            ", ".join(rivals),
        ]

    header = ["Row", "Case", "Time, us", "Dense, us", "Speed-up", "Own call", "Other libraries"]
    lines = [cells(row) for row in rows]
    used = [any(column) for column in zip(*lines, strict=True)]
    return markdown(list(compress(header, used)), [compress(line, used) for line in lines])


def peers(rows):
    """A column for each other library."""
    names = list(dict.fromkeys(name for row in rows for name in row["result"]["rivals"]))

    def cells(row):
        result = row["result"]
        dense, times = result["dense_microseconds"], map(result["rivals"].get, names)
        return [
            f"`{row['name']}`",
            f"{row['case']}, {result['layout'].replace('_', '-')}",
            f"{result['microseconds']:,.1f}",
            f"{dense:,.1f}",
            f"**{result['speedup']:.2f}**",
            *(f"{dense / time:.2f}" if isinstance(time, float) else "" for time in times),
        ]

    return markdown(["Row", "Case", "Time, us", "Dense, us", "Speed-up", *names], map(cells, rows))


def generation(rows):
    def speeds(found):
        return [f"{figure:,.0f}" for figure in found.values()]

    def cells(row):
        result = row["result"]
        one, *others = speeds(result["ours"])
        gains = f"**{result['speedup']:.2f}**", f"{result['loop_speedup']:.2f}"
        return [f"`{row['name']}`", row["case"], one, *gains, *others, f"{result['bytes'] / 1e9:.1f}"]

    one, *others = speeds(rows[0]["result"]["transformers"])
    rival = ["", "transformers: static cache, compiled", one, "", "", *others, ""]
    gains = "Over transformers", "Over our loop, dense"
    header = ["Row", "Case", "Tokens a second", *gains, "With 16 sequences", "First token, ms", "GB"]
    return markdown(header, [rival, *map(cells, rows)])


def summary(rows):
    speedups = {row["case"]: row["result"]["speedup"] for row in rows}
    slowest, fastest = (pick(speedups, key=speedups.get) for pick in (min, max))
    ends = (f"{speedups[case]:.2f} ({case})" for case in (slowest, fastest))
    mean = statistics.geometric_mean(speedups.values())
    return markdown(
        ["Cases", "Geometric mean", "Lowest", "Highest"], [[str(len(speedups)), f"{mean:.2f}", *ends]]
    )


def sweep(rows):
    """A line for each set."""
    sets = defaultdict(dict)
    for row in rows:
        name, _, shape = row["name"].rpartition("/")
        sets[name][shape] = row["result"]

    def cells(name, results):
        speedups = {shape: result["speedup"] for shape, result in results.items()}
        mean, tenth = mean_and_tenth(list(speedups.values()))
        untuned, _ = mean_and_tenth(
            [each["dense_microseconds"] / each["untuned_microseconds"] for each in results.values()]
        )
        slowest = min(speedups, key=speedups.get)
        lowest = f"{speedups[slowest]:.2f} (`{slowest}`)"
        return [f"`{name}`", str(len(results)), f"**{mean:.2f}**", f"{tenth:.2f}", lowest, f"{untuned:.2f}"]

    header = ["Set", "Shapes", "Geometric mean", "Tenth percentile", "Lowest", "Mean, untuned"]
    return markdown(header, [cells(*each) for each in sets.items()])


def machines(rows):
    commits = defaultdict(set)
    for row in rows:
        versions = row["environment"]["versions"]
        key = row["environment"]["device"], versions["torch"], versions["cudnn"]
        commits[key].add((row["commit"] or "unknown")[:7])
    lines = [[*key, ", ".join(sorted(found))] for key, found in sorted(commits.items())]
    return markdown(["GPU", "PyTorch", "cuDNN", "Commit"], lines)


def rewritten(page, rows):
    def block(match):
        opening, kind, patterns, end = match.groups()
        names = [name for pattern in patterns.split() for name in rows if fnmatchcase(name, pattern)]
        render = {each.__name__: each for each in (table, peers, generation, summary, sweep, machines)}[kind]
        return opening + (render([rows[name] for name in dict.fromkeys(names)]) if names else "") + end

    return BLOCK.sub(block, page)


def break_even(points):
    """Where the time, which is near linear in the sparsity, falls to dense's."""
    for (left, slower), (right, faster) in pairwise(points):
        if slower < 1 <= faster:
            return left + (right - left) * (1 / slower - 1) / (1 / slower - 1 / faster)
    return None


def plot(rows):
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for name, row in rows.items():
        if name.startswith("curve/"):
            _, kernel, line, share = name.split("/")
            curves[kernel, line].append((100 * float(share), row["result"]["speedup"]))
    figure = Figure(figsize=(12, 7), layout="constrained")
    for axes, (kernels, title) in zip(
        figure.subplots(2, 3, sharex=True, sharey=True).flat, PANELS.items(), strict=True
    ):
        axes.plot(range(50, 96), [100 / (100 - share) for share in range(50, 96)], "k:", label="ideal")
        axes.axhline(1, color="grey", linewidth=1)
        for (kernel, line), points in curves.items():
            if kernel in kernels.split():
                even = break_even(sorted(points))
                label = (f"{kernel}, " if " " in kernels else "") + line
                label += "" if even is None else f" (even at {even:.0f}%)"
                (drawn,) = axes.plot(*zip(*sorted(points), strict=True), "o-", markersize=4, label=label)
                if even is not None:
                    axes.plot(even, 1, "x", color=drawn.get_color(), markersize=8)
        ticks = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16]
        axes.set(title=title, yscale="log")
        axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.supxlabel("Zeros, %")
    figure.supylabel("Speed over dense")
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    results = read_rows()
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
    plot(results)
