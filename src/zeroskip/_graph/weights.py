"""The weights of a model's layers, as the planner sees them."""

import copy
import math
from functools import cached_property

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import Form, PackedWeight, QuantizedWeight, StoredWeight, in_form
from zeroskip._formats.packing import in_other_form
from zeroskip._formats.parameters import packed_weight, why_unpackable
from zeroskip._model.layers import Layer, find_layers, tied_weights
from zeroskip._model.offload import offloaded_tensors
from zeroskip._model.quantized import quantization_of
from zeroskip._model.rounding import dtype_of, rounding_key


class LayerWeight:
    """Only the sparse form is kept, since the others are as large as the dense weight."""

    def __init__(self, layer: Layer, obstacle: str | None, saves_memory: bool = False) -> None:
        self.layer = layer
        self._saves_memory = saves_memory
        self.obstacle = obstacle
        """Why the layer must stay as it is, or None."""
        self.kept: dict[Form, StoredWeight] = {}
        own = getattr(packed_weight(layer), "stored", None)
        self.quantization = own.quantization if isinstance(own, QuantizedWeight) else quantization_of(layer)

    @property
    def eight_bit_dtype(self) -> torch.dtype | None:
        """Of its input, if it rounds that."""
        rounding = self.quantization
        return (
            None if rounding is None or rounding.precision == "int8-weights" else dtype_of(rounding.precision)
        )

    @cached_property
    def input_key(self) -> str | None:
        rounding, dtype = self.quantization, self.eight_bit_dtype
        return rounding_key(dtype, rounding.input_scales, rounding.is_static) if rounding and dtype else None

    def in_floating_point(self) -> "LayerWeight":
        twin = LayerWeight(self.layer, self.obstacle)
        twin.quantization = None
        return twin

    @cached_property
    def sparse(self) -> StoredWeight | None:
        """None where too little of the weight is zero."""
        if (own := packed_weight(self.layer)) is not None:
            return own.stored if own.stored.is_sparse or self.quantization is None else None
        weight = self.layer.weight
        if type(weight) is not Tensor or not weight.is_floating_point() or not self.sparsity > 0:
            return None
        packed = in_form(weight, "sparse", self.quantization)
        return packed if packed.is_sparse else None

    @cached_property
    def sparsity(self) -> float:
        return sparsity_of(self.layer.weight)

    @property
    def pattern(self) -> str:
        return "dense" if self.sparse is None else str(self.sparse.pattern)

    def for_timing(self, form: Form) -> StoredWeight:
        """Whatever a kernel derives from it goes when it does."""
        if form == "sparse":
            assert self.sparse is not None
            packed = copy.copy(self.sparse)
        elif self.quantization is None:
            return in_form(self.layer.weight.to_dense(), form)
        elif (own := packed_weight(self.layer)) is not None:
            packed = in_other_form(own.stored, form)
        else:
            packed = in_form(self.layer.weight, form, self.quantization)
        packed.saves_memory = self._saves_memory
        return packed

    def for_running(self, form: Form) -> StoredWeight:
        if form not in self.kept:
            self.kept[form] = self.for_timing(form)
        return self.kept[form]

    def keep(self, form: Form, stored: StoredWeight) -> None:
        """The same weight in other memory takes the place of that form, whose own is then freed."""
        self.kept[form] = stored
        if form == "sparse":
            self.sparse = stored


def sparsity_of(weight: Tensor) -> float:
    if weight.is_meta:
        return math.nan
    if isinstance(weight, PackedWeight):
        return weight.sparsity
    return (
        1 - int(weight.count_nonzero()) / weight.numel() if type(weight) is Tensor and weight.numel() else 0
    )


def check_loaded(model: nn.Module) -> None:
    offloaded = offloaded_tensors(model)
    for name, parameter in model.named_parameters():
        if parameter.is_meta and name not in offloaded:
            raise ZeroskipError(f"{name!r} is on the meta device and has no values. Load the model first.")


def layer_weights(model: nn.Module, *, saves_memory: bool = False) -> dict[str, LayerWeight]:
    """`saves_memory` tells the kernels to keep no arrangement of their own, where they have the choice."""
    ties = tied_weights(model)

    def obstacle(layer: Layer) -> str | None:
        if layer.parameter.is_meta:
            return "a device_map offloads it"
        return f"tied to {ties[layer.name]}" if layer.name in ties else why_unpackable(layer)

    return {layer.name: LayerWeight(layer, obstacle(layer), saves_memory) for layer in find_layers(model)}
