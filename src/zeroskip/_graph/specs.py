"""A tensor's description without its values, and a stand-in made from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zeroskip._kernels.layout import Layout, layout_of, strides_for


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def layout(self, is_linear: bool) -> Layout:
        return layout_of(torch.empty_strided(self.shape, self.strides, device="meta"), is_linear=is_linear)

    def resized(self, shape: tuple[int, ...], layout: Layout | None, is_linear: bool) -> "Spec":
        """With another shape, in `layout` or else in its own."""
        if layout is None and shape == self.shape:
            return self
        strides = strides_for(shape, layout or self.layout(is_linear), is_linear=is_linear)
        return Spec(shape, strides, self.dtype, self.device)

    def sample(self, dtype: torch.dtype, zeros: float = 0.0) -> Tensor:
        """Random values, of which a share are zero."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        generator = torch.Generator(self.device).manual_seed(0)
        memory = torch.empty(span, dtype=dtype, device=self.device).uniform_(-1, 1, generator=generator)
        if zeros:
            memory.sub_(2 * zeros - 1).relu_()
        return memory.as_strided(self.shape, self.strides)
