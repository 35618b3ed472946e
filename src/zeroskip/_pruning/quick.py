"""The quick methods. They choose a mask, and leave the kept weights as they are."""

import torch
from torch import Tensor

from zeroskip._formats.patterns import as_matrix, from_matrix
from zeroskip._model.layers import Layer
from zeroskip._pruning.changes import check_finite
from zeroskip._pruning.lockstep import Lane
from zeroskip._pruning.masks import Target, kept_count, weight_mask
from zeroskip._pruning.shuffle import top_columns


def prune_by_magnitude(layer: Layer, target: Target, device: torch.device, time_limit: float) -> Tensor:
    weight = layer.weight.to(device)
    return torch.where(weight_mask(weight.abs(), target, layer.groups, time_limit), weight, 0)


def prune_by_activation(layer: Layer, target: Target, lanes: list[Lane], time_limit: float) -> Tensor | None:
    """Scores a weight by its size times the norm of its input. None if no input ever differs from zero."""
    energy = torch.stack([lane.sampler().inputs().square().sum(0) for lane in lanes]).sum(0)
    if not check_finite(energy, layer.name).any():
        return None
    weight = layer.weight.to(energy.device)
    norms = torch.stack([part.flatten() for part in energy.sqrt().chunk(layer.groups, 1)])
    scores = as_matrix(weight).abs().float() * norms.repeat_interleave(len(weight) // layer.groups, 0)
    if target.pattern.kind == "unstructured":
        # Row by row, since these scores do not compare across rows.
        kept = from_matrix(top_columns(scores, kept_count(scores.shape[1], target.sparsity)), weight.shape)
    else:
        kept = weight_mask(from_matrix(scores, weight.shape), target, layer.groups, time_limit)
    return torch.where(kept, weight, 0)
