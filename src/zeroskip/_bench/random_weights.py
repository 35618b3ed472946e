"""Makes a network with random weights behave enough like a trained one for its output to be checked."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import call
from zeroskip._model.batches import evaluating, model_device
from zeroskip._model.layers import find_layers
from zeroskip._pruning.dataflow import SUMS, Dataflow
from zeroskip._pruning.stage import Norm, Stage

# At zero, as timm starts them, residual branches hide their layers. At one, as torchvision does, a deep
# network amplifies rounding until no check means anything.
_BRANCH_SCALE = 0.2
_SAMPLES_FOR_STATISTICS = 8


@torch.no_grad()
def make_sane(model: nn.Module, example: Callable[[int], Any]) -> None:
    """Lets every layer of a random, perhaps pruned, model count, with activations of an ordinary size."""
    for layer in find_layers(model):
        weight = layer.weight
        if not weight.any():  # As ViT's head starts, which hides the whole model.
            weight.normal_(std=weight[0].numel() ** -0.5)
        weight.mul_((weight.numel() / weight.count_nonzero()).sqrt())
    for name, parameter in model.named_parameters():
        is_scale = name.endswith(("weight", "gamma", "layer_scale")) and parameter.squeeze().ndim == 1
        if is_scale and parameter.abs().max() < 1e-3:
            parameter.fill_(_BRANCH_SCALE)
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.affine]
    if not norms:
        return
    with evaluating(model), cudnn_search(False):
        samples = example(_SAMPLES_FOR_STATISTICS)
        for norm in _branch_ends(model, samples):
            norm.weight.fill_(_BRANCH_SCALE)
        for norm in norms:
            norm.train().momentum = 1.0
        call(model, samples)


def _branch_ends(model: nn.Module, samples: Any) -> Iterator[_BatchNorm]:
    """The norms whose output is added to a shortcut that has none."""
    calls = Dataflow(Stage(model, call, model_device(model)), samples).calls
    norms = {node: site.module for site in calls if isinstance(site, Norm) for node in calls[site]}
    for node, norm in norms.items():
        sums = (user for user in node.users if user and user.name in SUMS)
        if norm.affine and any(sum(each in norms for each in user.inputs) == 1 for user in sums):
            yield norm
