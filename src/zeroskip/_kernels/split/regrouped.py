"""Runs any sparse weight on the sparse tensor cores, by giving each tile of rows its own order of columns.

`conflict_free_quads` finds an order in which the tile is 2:4. The kernels that gather their input for V:2:M
then take it as it is. It is exact, and it keeps a second copy of the weight.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F

from zeroskip._formats import StoredWeight
from zeroskip._formats.patterns import Pattern
from zeroskip._formats.two_four import SharedTwoFourWeight, compress_quads
from zeroskip._kernels.mma.choice import able_configs
from zeroskip._kernels.mma.estimate import Config, microseconds
from zeroskip._kernels.mma.family import prepare_product
from zeroskip._kernels.mma.weight import WORD_COLUMNS, meta_weight
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.split.quads import conflict_free_quads

_LENGTHS = (64, 128, 256)


class RegroupedWeight(SharedTwoFourWeight):
    """V:2:M whose quads may take their columns from anywhere."""

    @property
    def quads(self) -> int:
        return self.parts["columns"].shape[1] // 4


@dataclass(frozen=True)
class Regrouped:
    length: int
    """Rows that share an order of the columns."""
    product: Config

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        ordered = weight.derive(("regrouped", self.length), lambda: regrouped(weight, self.length))
        return prepare_product(problem, ordered, self.product)


def regrouped(weight: StoredWeight, length: int) -> RegroupedWeight:
    rows, columns = weight.matrix_shape
    # The extra column of zeros is the one that -1 names.
    tiles = F.pad(weight.to_matrix(), (0, 1, 0, -rows % length)).unflatten(0, (-1, length))
    table = conflict_free_quads(tiles[..., :columns] != 0).flatten(1)
    quads = tiles.take_along_dim(table[:, None] % (columns + 1), 2).flatten(0, 1)[:rows].unflatten(1, (-1, 4))
    return _weight(weight.shape, length, compress_quads(quads) | {"columns": table.int()})


@lru_cache(maxsize=1024)
def regrouped_guesses(problem: Problem, shape: torch.Size, density: float) -> list[tuple[float, Regrouped]]:
    """Microseconds, without ordering any columns yet."""
    problem, guesses = problem.flattened(), []
    for length in (each for each in _LENGTHS if each == _LENGTHS[0] or each < 2 * shape[0]):
        columns = math.prod(shape[1:]) * _column_share(density, min(length, shape[0]))
        sizes = _sizes(shape, length, max(1, math.ceil(columns / WORD_COLUMNS)), problem.dtype)
        for config in able_configs(problem, sizes):
            # More rows than a tile has would only crowd the quads.
            if max(config.rows, _LENGTHS[0]) == length:
                guesses.append((microseconds(config, problem, sizes), Regrouped(length, config)))
    return guesses


def _sizes(shape: torch.Size, length: int, steps: int, dtype: torch.dtype) -> StoredWeight:
    parts = {
        "values": torch.empty(shape[0], 32 * steps, dtype=dtype, device="meta"),
        "codes": torch.empty(steps, shape[0], 8, dtype=torch.uint8, device="meta"),
        "columns": torch.empty(math.ceil(shape[0] / length), 64 * steps, dtype=torch.int32, device="meta"),
    }
    return meta_weight(_weight(shape, length, parts))


def _column_share(density: float, rows: int) -> float:
    """What a tile's product takes of the columns. The line is fitted to random masks of 16 to 256 rows."""
    used = 1 - (1 - density) ** rows
    crowding = rows * (density / used) ** 3 if used else 0
    return float(used * min(2, max(1, 0.1 + 0.55 * crowding)))


def _weight(shape: torch.Size, length: int, parts: dict[str, torch.Tensor]) -> RegroupedWeight:
    return RegroupedWeight(shape, Pattern("V:2:M", length, math.prod(shape[1:])), parts)
