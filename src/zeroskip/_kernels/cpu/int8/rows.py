"""Arranges a weight for rows.h, which has its rows in the lanes."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.int8.library import integer_set, native_step, skips_inputs
from zeroskip._kernels.cpu.int8.patches import (
    Steps,
    evened,
    first_sums,
    input_bytes,
    l2_bytes,
    pitch_of,
    starts_of,
)
from zeroskip._kernels.cpu.quads import apart, has_whole_quads, kept_in_quads
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Problem, Step

_WINDOW_BYTES = 16
_TILE_STEPS = 16
_MOST_PANEL_POSITIONS = 384
_FEW_POSITIONS = 4
"""Up to here the weight's bytes set the time in a model, which a timing with warm caches would not show."""
_FEWEST_LISTED_POSITIONS = 28
"""With fewer, skipping the zero inputs would only wait for the weight."""
# In cycles, for a team's step at one position. On Intel's cores a shuffle takes the turn of a multiply.
_STEP_CYCLES = {"quads": 1.7, "picks": 1.8, "every column": 1.2, "tiles": 0.2}
_WEIGHT_BYTES_A_CYCLE = 10


@dataclass(frozen=True)
class Rows:
    method: Literal["quads", "picks", "every column", "tiles"]
    """Only quads and picks skip the weight's zeros. Tiles are AMX's."""

    @classmethod
    def candidates(cls, problem: Problem, weight: StoredWeight) -> list[Self]:
        dense = [cls("every column"), *([cls("tiles")] if integer_set().has_tiles else [])]
        groups = _wide_groups(problem)
        if not weight.is_sparse and groups == problem.convolution.groups:
            return dense
        if has_whole_quads(weight) and problem.convolution.groups == 1:
            is_best = weight.saves_memory or problem.y.positions <= _FEW_POSITIONS
            return [cls("quads"), *([] if is_best else dense)]
        skips = cls("picks")._steps(problem, weight, groups) < dense[0]._steps(problem, weight, groups)
        return [cls("picks"), *([] if weight.saves_memory else dense)] if skips else dense

    def cycles(self, problem: Problem, weight: StoredWeight) -> float:
        target, positions = integer_set(), problem.unpooled_shape[0] * math.prod(problem.unpooled_shape[2:])
        positions = round_up(positions, 16) if self.method == "tiles" else positions
        step_bytes = target.lanes * (
            2 * target.depth + {"quads": target.depth / 2, "picks": 4}.get(self.method, 0)
        )
        step = positions * _STEP_CYCLES[self.method] + step_bytes / _WEIGHT_BYTES_A_CYCLE
        outputs = positions * weight.shape[0] / target.lanes
        return self._steps(problem, weight, _wide_groups(problem)) * step + outputs * (
            4 if problem.y.strides[1] == 1 else 12
        )

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        groups, target = _wide_groups(problem), integer_set()
        arrange = _picked if self.method == "picks" else _every_column
        if self.method == "quads":
            steps = weight.derive(("cpu int8 quads", target), lambda: _in_quads(weight))
        else:
            padding = -weight.matrix_shape[1] * (problem.convolution.groups // groups) % self._column_multiple
            key = ("cpu int8 rows", arrange, padding, groups, problem.convolution.groups, target)
            steps = weight.derive(key, lambda: arrange(self._teams(problem, weight, groups)))
        teams, pitch = (
            len(steps.starts) - 1,
            pitch_of(math.prod(problem.filter) * problem.x.shape[1] // groups),
        )
        tile = 32 if self.method == "tiles" else 12 if target.registers == 32 else 4
        # The patches stay in L2. Threads that have panels of their own copy nothing twice.
        most = min(l2_bytes() // 4 // (pitch * input_bytes()), _MOST_PANEL_POSITIONS)
        if self.method == "every column" and skips_inputs():
            most = max(most, _FEWEST_LISTED_POSITIONS)
        panel = evened(problem.y.positions, most, tile)
        work = min(panel, problem.y.positions + 4) * (8 + 2 * self._steps(problem, weight, groups) / teams)
        work += steps.values.nbytes / teams * library.WORK_OF_A_BYTE
        return native_step(
            "run_rows",
            problem,
            groups=groups,
            pitch=pitch,
            panel_positions=panel,
            teams=teams // groups,
            uses_tiles=self.method == "tiles",
            plane_bytes=steps.values.stride(0) if self.method == "quads" else 0,
            grain=math.ceil(library.LEAST_WORK / work),
            **steps._asdict(),
        )

    def _steps(self, problem: Problem, weight: StoredWeight, groups: int) -> int:
        def count() -> int:
            teams = self._teams(problem, weight, groups)
            return int(_window_steps(teams).sum())

        target = integer_set()
        if self.method == "picks":
            return weight.derive(("cpu int8 steps", groups, problem.convolution.groups, target), count)
        columns = math.prod(problem.filter) * problem.x.shape[1] // groups
        teams = groups * math.ceil(weight.shape[0] / groups / (2 * target.lanes))
        kept = round_up(columns, self._column_multiple) // (2 if self.method == "quads" else 1)
        return teams * kept // target.depth

    @property
    def _column_multiple(self) -> int:
        depth = integer_set().depth
        return {"quads": 16, "picks": 4 * depth, "every column": 4, "tiles": _TILE_STEPS * depth}[self.method]

    def _teams(self, problem: Problem, weight: StoredWeight, groups: int) -> Tensor:
        """[teams, rows, columns], padded with zeros."""
        team, merged = 2 * integer_set().lanes, problem.convolution.groups // groups
        matrix = weight.to_matrix().view(groups, merged, -1, math.prod(problem.filter), 1, weight.shape[1])
        if merged > 1:
            matrix = matrix * torch.eye(merged, dtype=torch.int8, device="cpu").view(merged, 1, 1, merged, 1)
        matrix = matrix.flatten(3).flatten(1, 2)
        matrix = F.pad(matrix, (0, -matrix.shape[2] % self._column_multiple, 0, -matrix.shape[1] % team))
        return matrix.view(-1, team, matrix.shape[2])


def _wide_groups(problem: Problem) -> int:
    """Narrow groups merge until they fill a team. Each row then has zeros for the channels of the others."""
    groups, most = problem.convolution.groups, max(1, 2 * integer_set().lanes // problem.group_filters)
    return groups // max(merged for merged in range(1, most + 1) if groups % merged == 0)


def _windows(teams: Tensor) -> Tensor:
    return teams.unflatten(2, (-1, _WINDOW_BYTES // input_bytes()))


def _window_steps(teams: Tensor) -> Tensor:
    """[teams, windows]: as many as the fullest row needs."""
    depth, fullest = integer_set().depth, (_windows(teams) != 0).sum(3, dtype=torch.uint8).amax(1)
    return (fullest.long() + depth - 1) // depth


def _every_column(teams: Tensor) -> Steps:
    steps, sums = teams.unflatten(2, (-1, depth := integer_set().depth)), first_sums(teams)
    if depth == 2:  # rows.h multiplies its steps in pairs.
        sums -= (steps[:, :, ::2].short() * steps[:, :, 1::2]).sum((2, 3), dtype=torch.int32)
    starts = torch.arange(len(teams) + 1, device="cpu") * steps.shape[2]
    return Steps(starts, None, steps.transpose(1, 2).contiguous(), sums)


def _in_quads(weight: StoredWeight) -> Steps:
    lanes = integer_set().lanes
    values, places = kept_in_quads(weight, 2 * lanes, 8)

    def in_planes(kept: Tensor) -> Tensor:
        """From [team, vector, lane, step, half, byte] to [half and vector, team, step, lane, byte]."""
        fours = kept.view(torch.int32).view(-1, 2, lanes, kept.shape[1] // 8, 2)
        return fours.permute(4, 1, 0, 3, 2).reshape(4, -1).contiguous().view(torch.int8)

    a, b, c, d = in_planes(places)
    planes = torch.cat([in_planes(values), (a | b << 2 | c << 4 | d << 6)[None]])
    negative = -values.clamp(max=0).sum(1, dtype=torch.int32)
    starts = torch.arange(len(values) // (2 * lanes) + 1, device="cpu") * (values.shape[1] // 8)
    return Steps(starts, None, apart(planes), first_sums(values) if integer_set().depth == 4 else negative)


def _picked(teams: Tensor) -> Steps:
    depth, windows, counts = integer_set().depth, _windows(teams), _window_steps(teams)
    width = windows.shape[3]
    # Each row's kept columns move to the front of their window, and its zeros to a spare place behind it.
    kept = windows != 0
    rank = kept.cumsum(3, dtype=torch.uint8).sub_(1).masked_fill_(~kept, width).long()
    column = torch.arange(width, dtype=torch.int8, device="cpu").expand_as(windows)
    team, window, turn = (torch.arange(4, device="cpu") < counts[..., None]).nonzero(as_tuple=True)

    def by_step(source: Tensor) -> Tensor:
        """[steps, vector, lanes * depth]."""
        fronts = source.new_zeros(*source.shape[:3], width + 1).scatter_(3, rank, source)[..., :width]
        return fronts.unflatten(3, (4, depth))[team, :, window, turn].reshape(
            len(team), 2, teams.shape[1] // 2 * depth
        )

    picks = by_step(column).view(torch.uint8)
    if input_bytes() == 2:
        picks = torch.stack([2 * picks, 2 * picks + 1], 3).flatten(2)
    values = torch.cat([by_step(windows).flatten(1), (picks[:, 0] | picks[:, 1] << 4).view(torch.int8)], 1)
    # An empty tensor has no address, and the kernel knows picks by theirs.
    places = F.pad(window.int() * _WINDOW_BYTES, (0, 1))
    return Steps(starts_of(counts.sum(1)), places, values, first_sums(teams))
