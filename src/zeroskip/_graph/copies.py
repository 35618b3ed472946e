"""Copies of a model that cost no memory for its weights."""

import copy
from typing import Any

from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.layers import Model
from zeroskip._nn.packed import PackedLayer
from zeroskip._nn.record import make_plain


def twin(model: Model) -> Model:
    """New modules, parameters and buffers around the same weights. Running it leaves `model` as it was."""
    memo = _packed_weights(model)
    for module in model.modules():
        memo |= {id(v): v.detach() for v in vars(module).values() if isinstance(v, Tensor) and not v.is_leaf}
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            learns = parameter.requires_grad and not parameter.is_inference()
            memo[id(parameter)] = nn.Parameter(parameter.data, learns)
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ZeroskipError(
            f"{type(model).__name__} cannot be copied: {error}. Keep open files and locks outside it."
        ) from error


def plain_twin(model: Model) -> Model:
    result = twin(model)
    make_plain(result)
    return result


def with_own_tensors(model: Model) -> Model:
    """A deep copy. Packed weights never change, so they are not copied."""
    return copy.deepcopy(model, _packed_weights(model))


def _packed_weights(model: nn.Module) -> dict[int, Any]:
    layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
    return {id(weight): weight for layer in layers for weight in layer._forms.values()}
