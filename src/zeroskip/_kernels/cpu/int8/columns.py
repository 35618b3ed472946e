"""Arranges a weight for columns.h, which has positions in the lanes."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight, VectorWeight
from zeroskip._formats.grouping import rows_by_group
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.int8.library import integer_set, native_step
from zeroskip._kernels.cpu.int8.patches import Steps, first_sums, l2_bytes, pitch_of, starts_of
from zeroskip._kernels.cpu.slices import slice_rows
from zeroskip._kernels.problem import Problem, Step

_SHORTEST_TEAM = 4
_STRIPE = 64


@dataclass(frozen=True)
class Columns:
    share: int
    """The rows in a team."""
    uses_tiles: bool = False

    @classmethod
    def candidates(cls, problem: Problem, weight: StoredWeight) -> list[Self]:
        target, length = integer_set(), weight.length if isinstance(weight, VectorWeight) else 1
        if not weight.is_sparse or problem.has_narrow_groups or _positions(problem) < target.lanes:
            return []
        share = max(length, _SHORTEST_TEAM)
        return [cls(share), *([cls(share, True)] if target.has_tiles and share >= 16 else [])]

    def cycles(self, problem: Problem, weight: StoredWeight) -> float:
        target, groups = integer_set(), problem.convolution.groups
        key = ("cpu int8 steps", self, groups, target)
        steps = weight.derive(key, lambda: int(self._counts(self._teams(weight, groups)[1]).sum()))
        tiles = math.ceil(_positions(problem) / (target.lanes * target.depth))
        step = target.depth * ((0.1 if self.uses_tiles else 0.6) * self.share + target.depth / 4)
        outputs = weight.shape[0] * target.depth * (12 if problem.y.strides[1] == 1 else 6)
        return tiles * (steps * step + outputs + 8 * groups * weight.matrix_shape[1])

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        target, groups = integer_set(), problem.convolution.groups
        steps = weight.derive(
            ("cpu int8 columns", self, groups, target), lambda: self._arranged(weight, groups)
        )
        teams, tile = len(steps.starts) - 1, target.lanes * target.depth
        # Each thread's sums stay in its L2 cache, unless one tile's are too many.
        tiles = torch.get_num_threads() * max(1, l2_bytes() // 4 // (4 * tile * weight.shape[0]))
        work = self.share * target.depth * (2 + int(steps.starts[-1]) / teams)
        return native_step(
            "run_columns",
            problem,
            groups=groups,
            pitch=pitch_of(weight.matrix_shape[1]),
            panel_positions=tile * min(tiles, math.ceil(problem.y.positions / tile)),
            teams=teams // groups,
            share=self.share,
            uses_tiles=self.uses_tiles,
            grain=math.ceil(library.LEAST_WORK / work),
            write_grain=math.ceil(library.LEAST_WORK / (16 * _STRIPE * target.depth)),
            **steps._asdict(),
        )

    def _teams(self, weight: StoredWeight, groups: int) -> tuple[Tensor, Tensor]:
        """Their rows, and their weights as [teams, share, columns]."""
        rows = slice_rows(weight, groups, self.share).flatten(0, 1)
        return rows, rows_by_group(weight.to_matrix(), rows)

    def _counts(self, teams: Tensor) -> Tensor:
        """Each team's steps. A tile of AMX takes 16."""
        multiple = 16 if self.uses_tiles else 1
        at_once = multiple * integer_set().depth
        return (_kept(teams).sum(1) + at_once - 1) // at_once * multiple

    def _arranged(self, weight: StoredWeight, groups: int) -> Steps:
        (rows, teams), target = self._teams(weight, groups), integer_set()
        depth, kept, counts = target.depth, _kept(teams), self._counts(teams)
        starts, (team, column) = starts_of(counts), kept.nonzero(as_tuple=True)
        rank = kept.cumsum(1)[team, column] - 1
        places = torch.zeros(int(starts[-1]) * depth, dtype=torch.int32, device="cpu")
        places[starts[team] * depth + rank] = _place_in_panel(column).int()

        # A team's values are [slices][runs][rows of a slice][columns of a run].
        height, run = (
            (16, 16 * depth) if self.uses_tiles else (4 if target.registers >= 8 * depth else 2, depth)
        )
        values = torch.zeros(
            len(places) * self.share, dtype=torch.int8 if depth == 4 else torch.int16, device="cpu"
        )
        first = starts[team] * depth * self.share + rank // run * run * height + rank % run
        row = torch.arange(self.share, device="cpu")
        index = first[:, None] + row // height * height * (counts[team] * depth)[:, None] + row % height * run
        values[index] = teams[team, :, column].to(values.dtype)
        return Steps(starts, places, values, first_sums(teams), rows.where(rows >= 0, weight.shape[0]).int())


def _positions(problem: Problem) -> int:
    batch, _, height, width = problem.unpooled_shape
    return batch * height * width


def _kept(teams: Tensor) -> Tensor:
    return teams.view(torch.uint8).amax(1).bool()


def _place_in_panel(column: Tensor) -> Tensor:
    """In bytes. It undoes `interleaved_from` of integers.h."""
    lanes, depth = integer_set().lanes, integer_set().depth
    within = column % (lanes * depth)
    vector, lane = within // 4 % depth, within // (4 * depth) * 4 + within % 4
    return (column - within + vector * lanes + lane) * 4 * lanes
