"""BatchNorm's statistics after pruning."""

import torch
from torch import Tensor

from zeroskip._pruning.changes import Changes
from zeroskip._pruning.lockstep import Lane
from zeroskip._pruning.stage import Norm


def gain(norm: Norm, device: torch.device) -> Tensor:
    """The factor by which a BatchNorm multiplies each channel."""
    factor = (norm.variance.to(device, torch.float32) + norm.module.eps).rsqrt()
    return factor if norm.module.weight is None else factor * norm.module.weight.to(factor)


def match_statistics(norm: Norm, lanes: list[Lane], shift: Tensor | float, changes: Changes) -> None:
    """Gives a BatchNorm's output the mean and variance that it has in the dense model on the same data.

    Taking the data's own statistics instead would also adapt the model to those few samples. `shift` is
    what the layer before it adds to the mean on purpose.
    """
    pairs = [(lane.own, twin) for lane in lanes if (twin := lane.dense_twin())]
    if not changes.values or not pairs:
        return
    own_mean, own_variance = _statistics([own.operation.input for own, _ in pairs])
    dense_mean, dense_variance = _statistics([twin.operation.input for _, twin in pairs])
    eps = norm.module.eps
    ratio = ((own_variance + eps) / (dense_variance + eps)).clamp(0.01, 100)
    changes.put(norm.mean, own_mean - (dense_mean + shift - norm.mean.to(ratio)) * ratio.sqrt(), norm.name)
    changes.put(norm.variance, ((norm.variance.to(ratio) + eps) * ratio - eps).clamp(min=0), norm.name)


def _statistics(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel."""
    others = [0, *range(2, maps[0].ndim)]
    count = sum(x.numel() for x in maps) // maps[0].shape[1]
    mean = torch.stack([x.sum(others, keepdim=True, dtype=torch.float32) for x in maps]).sum(0) / count
    squares = torch.stack([(x.float() - mean).square_().sum(others) for x in maps]).sum(0)
    return mean.flatten(), squares / count
