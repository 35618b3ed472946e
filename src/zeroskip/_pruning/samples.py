"""A layer's inputs and outputs as rows of samples: one row for each token, or each position of a filter."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._model.batches import real_tokens
from zeroskip._pruning.stepping import Operation

_GOLDEN = (math.sqrt(5) - 1) / 2


class Sampler:
    """Picks at most `quota` rows of one call of a layer, evenly spread, and never a padded token."""

    def __init__(self, operation: Operation, batch: Any, quota: int, seed: int):
        self.operation = operation
        self.is_conv = operation.name == "conv2d"
        source = operation.input
        if self.is_conv:
            self._set_geometry(source)
        total = self.images * self.height * self.width if self.is_conv else source.shape[:-1].numel()
        rows = torch.arange(total)
        if not self.is_conv and (real := real_rows(source, batch)) is not None:
            rows = rows[real.cpu()]
        if len(rows) > quota:
            steps = torch.arange(quota, dtype=torch.float64)
            places = (steps + (steps + seed) * _GOLDEN % 1) * (len(rows) / quota)
            rows = rows[places.long().clamp_(max=len(rows) - 1)]
        self.total = total
        self.rows = rows.to(source.device, non_blocking=True)
        if self.is_conv:
            line = self.rows // self.width
            self.position = line // self.height, line % self.height, self.rows % self.width

    def inputs(self) -> Tensor:
        """[rows, taps, channels] in fp32."""
        source = self.operation.input
        if not self.is_conv:
            return self.outputs(source).unsqueeze(1)
        maps = source.reshape(-1, *source.shape[-3:])
        maps = (F.pad(maps, self.padding) if any(self.padding) else maps).permute(0, 2, 3, 1)
        image, row, column = (index.view(-1, 1, 1) for index in self.position)
        down, across = (torch.arange(self.size[i], device=maps.device) * self.dilation[i] for i in (0, 1))
        patches = maps[image, row * self.stride[0] + down.unsqueeze(1), column * self.stride[1] + across]
        return patches.flatten(1, 2).float()

    def outputs(self, result: Tensor) -> Tensor:
        """[rows, channels] in fp32, of a tensor that is shaped like the layer's output."""
        if self.is_conv:
            return result.reshape(-1, *result.shape[-3:]).permute(0, 2, 3, 1)[self.position].float()
        return result.reshape(-1, result.shape[-1])[self.rows].float()

    def _set_geometry(self, source: Tensor) -> None:
        operation = self.operation
        self.size = tuple(operation.argument(1, "weight").shape[2:])
        self.stride = _pair(operation.argument(3, "stride", 1))
        self.dilation = _pair(operation.argument(5, "dilation", 1))
        reach = [gap * (size - 1) for size, gap in zip(self.size, self.dilation, strict=True)]
        padding = operation.argument(4, "padding", 0)
        both = reach if padding == "same" else [2 * x for x in _pair(0 if padding == "valid" else padding)]
        self.padding = both[1] // 2, both[1] - both[1] // 2, both[0] // 2, both[0] - both[0] // 2
        self.images = source.shape[:-3].numel()
        self.height, self.width = (
            (source.shape[axis - 2] + both[axis] - reach[axis] - 1) // self.stride[axis] + 1
            for axis in (0, 1)
        )


def real_rows(values: Tensor, batch: Any) -> Tensor | None:
    """Which rows are not padding, if `values` has one row for each token of the batch."""
    tokens = real_tokens(batch)
    if tokens is None or values.shape[:-1] not in (tokens.shape, (tokens.numel(),)):
        return None
    return tokens.flatten()


def _pair(value: Any) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else list(value)
    return values[0], values[-1]
