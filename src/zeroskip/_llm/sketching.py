"""Runs a model without reading its weight matrices, for runs whose values do not matter.

That is quicker, and no layer keeps an arrangement of its weight that the fused passes have no use for.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Sketching(TorchFunctionMode):
    """Each product with a parameter repeats a token's features, so it still depends on that token alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and _is_matrix(args[1]):
            return _resized(args[0], args[1].shape[0])
        if func is torch.addmm and len(args) > 2 and _is_matrix(args[2]):
            return _resized(args[1], args[2].shape[1])
        return func(*args, **kwargs or {})


def _is_matrix(weight: Any) -> bool:
    return isinstance(weight, nn.Parameter) and weight.ndim == 2


def _resized(x: Tensor, width: int) -> Tensor:
    return torch.cat([x] * (width // x.shape[-1]) + [x[..., : width % x.shape[-1]]], -1).contiguous()
