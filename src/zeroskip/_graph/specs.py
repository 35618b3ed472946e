"""A tensor's description without its values, and a stand-in made from it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.layout import Layout, layout_of, strides_for
from zeroskip._kernels.problem import Epilogue, Scales
from zeroskip._model.rounding import LARGEST, in_eight_bits
from zeroskip._ops import Operation
from zeroskip._runtime.dynamo import size_when_traced


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def traced(cls, value: Any) -> "Spec | None":
        """Of a fake tensor, at the sizes that it was traced with. None for any other value."""
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        shape, strides = (tuple(map(size_when_traced, sizes)) for sizes in (value.shape, value.stride()))
        return None if None in shape + strides else cls(shape, strides, value.dtype, value.device)

    @property
    def tokens(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def _span(self) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def transposed(self) -> "Spec":
        """With its first two axes swapped."""
        shape, strides = ((*each[1::-1], *each[2:]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def has_layout(self, is_linear: bool) -> bool:
        """Whether converting to the name of its layout restores its strides."""
        meta = torch.empty_strided(self.shape, self.strides, device="meta")
        return meta.is_contiguous() or (
            not is_linear and meta.is_contiguous(memory_format=torch.channels_last)
        )

    def layout(self, is_linear: bool) -> Layout:
        return layout_of(torch.empty_strided(self.shape, self.strides, device="meta"), is_linear=is_linear)

    def resized(self, shape: tuple[int, ...], layout: Layout | None, is_linear: bool) -> "Spec":
        """With another shape, in `layout` or else in its own."""
        if layout is None and shape == self.shape:
            return self
        strides = strides_for(shape, layout or self.layout(is_linear), is_linear=is_linear)
        return Spec(shape, strides, self.dtype, self.device)

    def sample(self, dtype: torch.dtype, zeros: float = 0.0) -> Tensor:
        """Random values. With a share of `zeros`, none is negative."""
        if dtype in LARGEST:
            memory = replace(self, shape=(self._span,), strides=(1,)).sample(torch.float32, zeros)
            return in_eight_bits(64 * memory, dtype).as_strided(self.shape, self.strides)
        generator = torch.Generator(self.device).manual_seed(0)
        memory = torch.empty(self._span, dtype=dtype, device=self.device).uniform_(-1, 1, generator=generator)
        if zeros:
            memory.sub_(2 * zeros - 1).relu_()
        return memory.as_strided(self.shape, self.strides)


class CallSpec(NamedTuple):
    """A call of a layer, without its values."""

    operation: Operation
    x: Spec
    epilogue: tuple[Spec | None, ...]
    scales: tuple[int, ...] = (0, 0, 0, 0)
    """The length of each of `Scales`, or 0."""
    zeros: float = 0.0
    """The share of x that is zero, where that bears on the time."""

    @property
    def dtype(self) -> torch.dtype:
        return self.operation.float_dtype or self.x.dtype

    def samples(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Epilogue]:
        """What had the call's dtype takes this one. A scale stays float32."""

        def sample(spec: Spec | None, is_scale: bool = False, zeros: float = 0.0) -> Any:
            follows = spec is not None and spec.dtype == self.dtype and not is_scale
            return spec and replace(spec, device=device).sample(dtype if follows else spec.dtype, zeros)

        scale, bias, residual = self.epilogue
        ones = (
            torch.ones(size, dtype=torch.float32, device=device) if size else None for size in self.scales
        )
        terms = sample(scale, True), sample(bias, scale is not None), sample(residual)
        return sample(self.x, zeros=self.zeros), Epilogue(*terms, Scales(*ones))
