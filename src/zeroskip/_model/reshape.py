"""Turns any layer's tensor into the weight of a Linear or a Conv2d, which patterns and formats know."""

from typing import NamedTuple

from torch import Tensor


class Reshape(NamedTuple):
    module_shape: tuple[int, ...]
    """As the module holds the tensor."""
    shape: tuple[int, ...]
    """[out, in] or [out, in, height, width]."""
    transposed_groups: int = 0
    """If the module has inputs before outputs: the number of groups, or experts, that it has them in."""

    @property
    def is_matrix(self) -> bool:
        """Whether it changes nothing, or is a plain transpose."""
        return self.transposed_groups <= 1 and len(self.shape) == len(self.module_shape) == 2

    @property
    def is_identity(self) -> bool:
        return not self.transposed_groups and self.shape == self.module_shape

    def to_weight(self, tensor: Tensor) -> Tensor:
        """A view, unless several groups are transposed."""
        if self.is_matrix or self.is_identity:
            return tensor.t() if self.transposed_groups else tensor
        if hasattr(tensor, "unshaped"):  # A packed one.
            return tensor.unshaped()
        if groups := self.transposed_groups:
            tensor = tensor.reshape(groups, self.shape[1], -1, *self.shape[2:]).transpose(1, 2)
        return tensor.reshape(self.shape)

    def to_module(self, weight: Tensor) -> Tensor:
        if self.is_matrix:
            return weight.t() if self.transposed_groups else weight
        if groups := self.transposed_groups:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2)
        return weight.reshape(self.module_shape)
