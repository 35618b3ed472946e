"""A layer's inputs and outputs as rows of samples: one row for each token, or each position of a filter."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._model.batches import real_tokens
from zeroskip._pruning.stage import Operation

_GOLDEN = (math.sqrt(5) - 1) / 2


class Sampler:
    """Picks at most `quota` rows of one call of a layer, evenly spread, and never a padded token."""

    def __init__(self, operation: Operation, batch: Any, quota: int, seed: int):
        self.operation, source = operation, operation.input
        self.window = _Window(operation) if operation.is_conv else None
        self.total = self.window.images * self.window.positions if self.window else source.shape[:-1].numel()
        rows = torch.arange(self.total)
        if not self.window and (real := real_rows(source, batch)) is not None:
            rows = rows[real.cpu()]
        self.offered = len(rows)
        if len(rows) > quota:
            steps = torch.arange(quota, dtype=torch.float64)
            places = (steps + (steps + seed) * _GOLDEN % 1) * (len(rows) / quota)
            rows = rows[places.long().clamp_(max=len(rows) - 1)]
        self.rows = rows.to(source.device, non_blocking=True)

    def inputs(self) -> Tensor:
        """[rows, taps, channels] in fp32."""
        source, window = self.operation.input, self.window
        if window is None:
            return self.outputs(source).unsqueeze(1)
        maps = source.reshape(window.images, source.shape[-1 - len(window.axes)], -1).mT
        places, is_inside = window.taps(self.rows % window.positions)
        return (
            maps[self.rows[:, None] // window.positions, places]
            .float()
            .masked_fill_(~is_inside[..., None], 0)
        )

    def outputs(self, result: Tensor) -> Tensor:
        """[rows, channels] in fp32, of a tensor that is shaped like the layer's output."""
        if (window := self.window) is None:
            return result.reshape(-1, result.shape[-1])[self.rows].float()
        maps = result.reshape(window.images, -1, window.positions).mT
        return maps[self.rows // window.positions, self.rows % window.positions].float()


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    size: int
    stride: int
    dilation: int
    padding: int


class _Window:
    """Where a convolution reads, in any number of dimensions, and also if it is transposed."""

    def __init__(self, operation: Operation) -> None:
        sizes, self.is_transposed = operation.argument(1, "weight").shape[2:], "transpose" in operation.name
        shape, self.axes = operation.input.shape, []

        def setting(position: int, name: str, default: int, axis: int) -> Any:
            value = operation.argument(position, name, default)
            return value[axis % len(value)] if isinstance(value, tuple | list) else value

        for axis, (inputs, size) in enumerate(zip(shape[-len(sizes) :], sizes, strict=True)):
            stride, padding = setting(3, "stride", 1, axis), setting(4, "padding", 0, axis)
            dilation = setting(7 if self.is_transposed else 5, "dilation", 1, axis)
            reach = dilation * (size - 1)
            both = {"same": reach, "valid": 0}[padding] if isinstance(padding, str) else 2 * padding
            if self.is_transposed:
                outputs = (inputs - 1) * stride - both + reach + setting(5, "output_padding", 0, axis) + 1
            else:
                outputs = (inputs + both - reach - 1) // stride + 1
            self.axes.append(_Axis(inputs, outputs, size, stride, dilation, both // 2))
        self.images = shape[: -1 - len(sizes)].numel()
        self.positions = math.prod(axis.outputs for axis in self.axes)

    def taps(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For each output position and tap: the input position, and whether there is one."""
        places = torch.zeros_like(positions)[:, None]
        is_inside = places == 0
        coordinates = torch.unravel_index(positions, [axis.outputs for axis in self.axes])
        for axis, coordinate in zip(self.axes, coordinates, strict=True):
            offsets = torch.arange(axis.size, device=positions.device) * axis.dilation - axis.padding
            if self.is_transposed:
                spread = coordinate[:, None] - offsets
                read = torch.where(spread % axis.stride == 0, spread // axis.stride, -1)
            else:
                read = coordinate[:, None] * axis.stride + offsets
            inside = read.clamp(0, axis.inputs - 1)
            places = (places[:, :, None] * axis.inputs + inside[:, None]).flatten(1)
            is_inside = (is_inside[:, :, None] & (read == inside)[:, None]).flatten(1)
        return places, is_inside


def real_rows(values: Tensor, batch: Any) -> Tensor | None:
    """Which rows are not padding, if `values` has one row for each token of the batch."""
    tokens = real_tokens(batch)
    if tokens is None or values.shape[:-1] not in (tokens.shape, (tokens.numel(),)):
        return None
    return tokens.flatten()
