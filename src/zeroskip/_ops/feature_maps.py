"""Ops on feature-major maps, which PyTorch runs faster on a view in the order of their memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zeroskip._runtime.subclass import is_traced


def spatial_mean(x: Tensor, keepdim: bool, layout: str) -> Tensor:
    """Over each image, in the standard layout."""
    means = x.permute(1, 2, 3, 0).mean((1, 2)).t() if layout == "feature_major" else x.mean((2, 3))
    return means.contiguous()[:, :, None, None] if keepdim else means.contiguous()


def concatenate(maps: Sequence[Tensor]) -> Tensor:
    """Along the channels, which only puts one map after the other."""
    return torch.cat([each.permute(1, 2, 3, 0) for each in maps]).permute(3, 0, 1, 2)


def new_state() -> dict[str, Any]:
    """Not `dict` itself, which Inductor takes for an op of that name."""
    return {}


def concatenate_growing(maps: Sequence[Tensor], state: dict[str, Any], most_channels: int) -> Tensor:
    """For a list that grows from call to call, as in DenseNet: only the new maps are copied.

    The calls share `state`, which starts empty, and their results share memory.
    """
    if is_traced(maps[0]):  # The compiler fuses a `cat` into whatever reads it.
        return concatenate(maps)
    if not state:
        batch, _, height, width = maps[0].shape
        memory = maps[0].new_empty(most_channels, height, width, batch).permute(3, 0, 1, 2)
        state.update(memory=memory, maps=0, channels=0)
    memory, channels = state["memory"], state["channels"]
    for each in maps[state["maps"] :]:
        memory.narrow(1, channels, each.shape[1]).copy_(each)
        channels += each.shape[1]
    state.update(maps=len(maps), channels=channels)
    return memory.narrow(1, 0, channels)
