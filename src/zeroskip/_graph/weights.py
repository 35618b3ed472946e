"""The weights of a model's layers, as the planner sees them."""

import copy
import math
from functools import cached_property

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._model.layers import Layer, find_layers, tied_weights
from zeroskip._nn.forms import Form, is_sparse, make_form
from zeroskip._nn.packed import PackedLayer, why_unpackable


class LayerWeight:
    """Only the sparse form is kept, since the others are as large as the dense weight."""

    def __init__(self, layer: Layer, obstacle: str | None, frugal: bool = False) -> None:
        self.layer = layer
        self.saves_memory = frugal
        self.obstacle = obstacle
        """Why the layer must stay as it is, or None."""
        self._kept: dict[Form, StoredWeight] = {}

    @cached_property
    def sparse(self) -> StoredWeight | None:
        """None where too little of the weight is zero."""
        if isinstance(self.layer.module, PackedLayer):
            return self.layer.module._forms.get("sparse")
        weight = self.layer.weight
        if type(weight) is not Tensor or not weight.is_floating_point() or self.sparsity == 0:
            return None
        packed = make_form("sparse", weight)
        return packed if is_sparse(packed) else None

    @cached_property
    def sparsity(self) -> float:
        if isinstance(self.layer.module, PackedLayer):
            packed = self.layer.module._smallest_form()
            return math.nan if packed.device.type == "meta" else packed.sparsity
        weight = self.layer.weight
        return (
            1 - int(weight.count_nonzero()) / weight.numel()
            if type(weight) is Tensor and weight.numel() and not weight.is_meta
            else 0
        )

    @property
    def shape(self) -> torch.Size:
        """Output features first."""
        module = self.layer.module
        return (module._smallest_form() if isinstance(module, PackedLayer) else self.layer.weight).shape

    @property
    def pattern(self) -> str:
        return "dense" if self.sparse is None else str(self.sparse.pattern)

    def for_timing(self, form: Form) -> StoredWeight:
        """Whatever a kernel derives from it goes when it does."""
        if form == "sparse":
            assert self.sparse is not None
            packed = copy.copy(self.sparse)
            packed.saves_memory = self.saves_memory
            return packed
        module = self.layer.module
        dense = module._smallest_form().to_dense() if isinstance(module, PackedLayer) else self.layer.weight
        return make_form(form, dense)

    def for_running(self, form: Form) -> StoredWeight:
        if form not in self._kept:
            self._kept[form] = self.for_timing(form)
        return self._kept[form]


def check_loaded(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ZeroskipError(f"{name!r} is on the meta device and has no values. Load the model first.")


def layer_weights(model: nn.Module, *, frugal: bool = False) -> dict[str, LayerWeight]:
    """`frugal` tells the kernels to keep no arrangement of their own, where they have the choice."""
    ties = tied_weights(model)

    def obstacle(layer: Layer) -> str | None:
        return f"tied to {ties[layer.name]}" if layer.name in ties else why_unpackable(layer.module)

    return {layer.name: LayerWeight(layer, obstacle(layer), frugal) for layer in find_layers(model)}
