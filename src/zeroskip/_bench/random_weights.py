"""Makes a network with random weights behave enough like a trained one for its output to be checked."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import call
from zeroskip._model.batches import evaluating
from zeroskip._model.layers import find_layers

# At zero, as timm starts them, residual branches hide their layers. At one, as torchvision does, a deep
# network amplifies rounding until no check means anything.
_BRANCH_SCALE = 0.2
_SAMPLES_FOR_STATISTICS = 8


@torch.no_grad()
def make_sane(model: nn.Module, example: Callable[[int], Any]) -> None:
    """Lets every layer of a random, perhaps pruned, model count, with activations of an ordinary size."""
    for layer in find_layers(model):
        weight = layer.weight
        weight.mul_((weight.numel() / weight.count_nonzero().clamp_min(1)).sqrt())
    for name, parameter in model.named_parameters():
        is_scale = name.endswith(("weight", "gamma", "layer_scale")) and parameter.squeeze().ndim == 1
        if is_scale and parameter.abs().max() < 1e-3:
            parameter.fill_(_BRANCH_SCALE)
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.affine]
    if not norms:
        return
    with evaluating(model), cudnn_search(False):
        samples = example(_SAMPLES_FOR_STATISTICS)
        for norm in _branch_ends(model, norms, samples):
            norm.weight.fill_(_BRANCH_SCALE)
        for norm in norms:
            norm.train().momentum = 1.0
        call(model, samples)


def _branch_ends(model: nn.Module, norms: list[_BatchNorm], samples: Any) -> list[_BatchNorm]:
    """The norms whose output is added to a shortcut that has none."""
    sources: dict[Tensor, _BatchNorm] = {}
    ends: list[_BatchNorm] = []

    class Additions(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.add, Tensor.add, Tensor.add_):
                added = [sources.pop(each) for each in args if isinstance(each, Tensor) and each in sources]
                ends.extend(added if len(added) == 1 else ())
            return function(*args, **(kwargs or {}))

    with ExitStack() as stack, Additions():
        for norm in norms:
            stack.enter_context(
                norm.register_forward_hook(lambda norm, _, output: sources.update({output: norm}))
            )
        call(model, samples)
    return ends
