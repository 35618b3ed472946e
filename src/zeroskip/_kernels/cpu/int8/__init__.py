"""Exact products of int8 operands, with the whole epilogue.

`rows` puts rows of the weight in the lanes of a vector, and serves any weight. `columns` puts positions
there, and suits rows that keep the same columns.
"""

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu.int8.columns import Columns
from zeroskip._kernels.cpu.int8.library import skips_inputs as skips_inputs
from zeroskip._kernels.cpu.int8.library import why_unavailable
from zeroskip._kernels.cpu.int8.rows import Rows
from zeroskip._kernels.problem import Problem

MOST_COLUMNS = 2**17
# A configuration that is expected to be this much slower than the best is not timed.
_HOPELESS = 1.6


def refusal(problem: Problem, weight: StoredWeight) -> str | None:
    if weight.matrix_shape[1] > MOST_COLUMNS:
        return f"its sums of 32 bits hold up to {MOST_COLUMNS} products"
    return why_unavailable()


def ranked_configs(problem: Problem, weight: StoredWeight) -> list[Rows | Columns]:
    configs: list[Rows | Columns] = [*Rows.candidates(problem, weight), *Columns.candidates(problem, weight)]
    cycles = {config: config.cycles(problem, weight) for config in configs}
    ranked = sorted(cycles, key=cycles.__getitem__)
    return [config for config in ranked if cycles[config] <= _HOPELESS * cycles[ranked[0]]]
