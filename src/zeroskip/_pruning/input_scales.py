"""Chooses how a tensor is rounded: a scale for each channel, and whether its range is fixed.

A channel's scale moves error between the input and the weight. Candidates take their ranges from one half of
the samples and are judged on the other, so that a range which new data would overrun is charged for it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._model.rounding import FP8, LARGEST, on_grid, scale_for
from zeroskip._pruning.samples import real_rows

_SAMPLE_VALUES = 2**19
_LEAST_ROWS = 256
_FEWEST_TOKENS = 16
"""With fewer to judge on, a Linear's range is not fixed."""
_STRENGTHS = (0.0, 0.35, 0.5, 0.65, 0.8, 1.0)
"""How far a channel's scale follows its range, as an exponent."""
_REACHES = {torch.int8: (0.35, 0.5, 0.7, 1.0, 1.4), FP8: (4.0,)}
"""The fixed range over the largest value seen. Room to spare costs fp8 nothing."""
_COMPENSATED = 0.5
"""About this share of the error of rounding a weight to nearest is left after the fit."""
_STATIC_COST = 1.5
_NEGLIGIBLE = 0.02**2
"""A Linear's range is fixed if that multiplies its squared error by no more than the first, or keeps it, over
the squared output, below the second."""


class InputRounding(NamedTuple):
    scales: Tensor
    is_static: bool


@dataclass
class Observed:
    """A tensor on the calibration data, in float32."""

    first: Tensor
    """The largest size of each channel in the first half of the samples."""
    ranges: Tensor
    """The same in all of them."""
    rows: Tensor
    """[tokens or positions, channels], spread over the second half."""

    @classmethod
    def of(cls, tensors: Iterable[tuple[Tensor, Any]], spatial: int, count: int) -> "Observed":
        """About `count` tensors, each with its batch. `spatial` axes follow the channels."""
        firsts, seconds, samples = [], [], []
        for x, batch in tensors:
            rows = x.movedim(-1 - spatial, -1).reshape(-1, x.shape[-1 - spatial])
            if not spatial and (real := real_rows(x, batch)) is not None:
                rows = rows[real.to(rows.device)]
            rows = rows if len(rows) else rows.new_zeros(1, rows.shape[1])
            first, second = rows[: (len(rows) + 1) // 2], rows[len(rows) // 2 :]
            firsts.append(first.abs().amax(0))
            seconds.append(second.abs().amax(0))
            quota = max(_LEAST_ROWS, _SAMPLE_VALUES // rows.shape[1]) // count + 1
            picks = torch.randperm(len(second), generator=torch.Generator().manual_seed(0))[:quota]
            samples.append(second[picks.to(rows.device)])
        first, second = (torch.stack(each).amax(0).float() for each in (firsts, seconds))
        return cls(first, torch.maximum(first, second), torch.cat(samples).float())


def choose_rounding(
    seen: Observed, weights: Sequence[Tensor], dtype: torch.dtype, is_map: bool, may_fix: bool = True
) -> InputRounding:
    """For the layers that read the tensor. Their `weights` are [rows, channels, taps], in float32.

    With no weights every channel counts alike. A feature map's range is always fixed, and that of
    tokens only with `may_fix`.
    """
    judge = _Judge(seen.rows, weights, dtype, is_map)
    statics, dynamics = [], []
    for strength in _STRENGTHS:
        shape = judge.shape(seen.first, strength)
        of_weights, fitted = judge.weight_error(shape), _fitted(shape, seen.first, dtype)
        statics += [judge.static_error(fitted * reach) + of_weights for reach in _REACHES[dtype]]
        if not is_map:
            dynamics.append(judge.dynamic_error(shape) + of_weights)
    error, best = torch.stack(statics).min(0)
    if dynamics:
        least, place = torch.stack(dynamics).min(0)
        is_cheap = error <= max(_STATIC_COST * float(least), _NEGLIGIBLE)
        if not (may_fix and is_cheap and len(seen.rows) >= _FEWEST_TOKENS):
            return InputRounding(judge.shape(seen.ranges, _STRENGTHS[int(place)]), is_static=False)
    place, reach = divmod(int(best), len(_REACHES[dtype]))  # type: ignore[assignment]
    fitted = _fitted(judge.shape(seen.ranges, _STRENGTHS[place]), seen.ranges, dtype)
    return InputRounding(fitted * _REACHES[dtype][reach], is_static=True)


def _fitted(shape: Tensor, ranges: Tensor, dtype: torch.dtype) -> Tensor:
    """The multiple of `shape` that just holds every channel. A tensor of zeros gets the range 1."""
    largest = (_floored(ranges, 1.0) / shape).max()
    return shape * scale_for(largest, dtype)


def _floored(sizes: Tensor, share: float) -> Tensor:
    """No smaller than a share of the typical one. A channel that was quiet so far may not stay so."""
    typical = sizes.masked_fill(sizes <= 1e-4 * sizes.max(), torch.nan).nanmedian().nan_to_num(1.0)
    return sizes.clamp(min=(share * typical).clamp(min=1e-12))


class _Judge:
    """Estimates the squared error of the layers' outputs over their squared size, with errors independent."""

    def __init__(self, rows: Tensor, weights: Sequence[Tensor], dtype: torch.dtype, is_map: bool) -> None:
        self.rows, self.dtype, self.is_map, self.has_weights = rows, dtype, is_map, bool(weights)
        weights = [each / each.norm().clamp(min=1e-20) for each in weights] or [
            torch.ones_like(rows[:1, :, None])
        ]
        self.sizes = torch.cat([each.abs().amax(2) for each in weights])
        self.kept = torch.cat([(each != 0).sum(2).float() for each in weights])
        self.gains = sum(each.square().sum((0, 2)) for each in weights)
        energies = rows.square() @ self.gains
        # Each token counts alike: a few huge ones must not decide for the others.
        typical = energies.mean().expand_as(energies) if is_map else energies + 0.1 * energies.median()
        self.shares = 1 / (len(rows) * typical).clamp(min=1e-30)
        self.energies = self.shares @ rows.square()

    def shape(self, ranges: Tensor, strength: float) -> Tensor:
        """Scales up to a common factor, with a geometric mean of 1."""
        logs = _floored(ranges, 0.5).log() * strength
        if strength and not self.is_map:
            logs -= _floored(self.sizes.amax(0), 0.25).log() * (1 - strength)
        return (logs - logs.mean()).exp()

    def weight_error(self, scales: Tensor) -> Tensor | float:
        if self.dtype == FP8 or not self.has_weights:  # fp8's error follows each value, whatever the scale.
            return 0.0
        steps = (self.sizes * scales).amax(1) / LARGEST[self.dtype]
        return _COMPENSATED / 12 * steps.square() @ (self.kept @ (self.energies / scales.square()))

    def static_error(self, scales: Tensor) -> Tensor:
        errors = on_grid(self.rows / scales, self.dtype).mul_(scales).sub_(self.rows)
        return self.shares @ (errors.square_() @ self.gains)

    def dynamic_error(self, scales: Tensor) -> Tensor:
        return self.static_error(scales * scale_for((self.rows / scales).abs().amax(1, True), self.dtype))
