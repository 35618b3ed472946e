"""The weights of a model's layers, as the planner sees them."""

import copy
import math
from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import Form, PackedWeight, QuantizedWeight, StoredWeight, from_parts, in_form
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.packing import has_zeros_to_pack, in_other_form
from zeroskip._formats.parameters import pack_layer, packed_weight, why_unpackable
from zeroskip._formats.patterns import as_matrix
from zeroskip._model.layers import Layer, find_layers, tied_weights
from zeroskip._model.offload import offloaded_tensors
from zeroskip._model.quantized import quantization_of
from zeroskip._model.rounding import dtype_of, rounding_key


class LayerWeight:
    """Only the sparse form is kept, since the others are as large as the dense weight."""

    def __init__(
        self, layer: Layer, obstacle: str | None, saves_memory: bool = False, replaces: bool = False
    ) -> None:
        self.layer = layer
        self.obstacle = obstacle
        """Why the layer must stay as it is, or None."""
        self.saves_memory = saves_memory
        """Tells the kernels to keep no arrangement of their own, where they have the choice."""
        self._replaces = replaces
        self._kept: dict[Form, StoredWeight] = {}
        own = self._own
        self.quantization = own.quantization if isinstance(own, QuantizedWeight) else quantization_of(layer)

    @property
    def _own(self) -> StoredWeight | None:
        return getattr(packed_weight(self.layer), "stored", None)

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

    def saving_memory(self) -> "LayerWeight":
        twin = copy.copy(self)
        twin.saves_memory, twin.sparse = True, self.sparse
        return twin

    @cached_property
    def sparse(self) -> StoredWeight | None:
        """None where too little of the weight is zero."""
        own, weight = self._own, self.layer.weight
        if own is not None and own.is_sparse:
            return own
        if type(weight) not in (Tensor, PackedWeight) or not weight.is_floating_point():
            return None
        if not has_zeros_to_pack(self.sparsity, 1 if self.quantization else weight.itemsize):
            return None
        packed = in_form(weight, "sparse", self.quantization) if own is None else in_other_form(own, "sparse")
        return packed if packed.is_sparse else None

    @property
    def likeness(self) -> Hashable:
        """Equal for weights that every kernel takes as long on."""
        weight, rounding, sparse = self.layer.weight, self.quantization, self.sparse
        size = sparse and round(sparse.parts["values"].numel() / sparse.shape.numel(), 2)
        scheme = rounding and (
            rounding.precision,
            rounding.is_static,
            bool(rounding.input_scales.eq(1).all()),
        )
        return weight.shape, weight.dtype, self.pattern, size, scheme, self.saves_memory

    @cached_property
    def sparsity(self) -> float:
        return sparsity_of(self.layer.weight)

    @property
    def pattern(self) -> str:
        return "dense" if self.sparse is None else str(self.sparse.pattern)

    def for_timing(self, form: Form, *, shares: bool = False) -> StoredWeight:
        """Whatever a kernel derives from it goes when it does. If it `shares`, it copies no dense weight."""
        own = self.sparse if form == "sparse" else self._own
        if own is None and shares and form == "dense" and self.quantization is None:
            weight = self.layer.weight.to_dense()
            packed = from_parts("dense", weight.shape, "dense", {"values": as_matrix(weight)})
        elif own is None:
            packed = in_form(self.layer.weight.to_dense(), form, self.quantization)
        elif form == "sparse" or (form == "dense" and not own.is_sparse):
            packed = copy.copy(own)
        else:
            packed = in_other_form(own, form)
        packed.saves_memory = self.saves_memory and (form == "sparse" or self.quantization is not None)
        return packed

    def for_running(self, form: Form) -> StoredWeight:
        """The copies of a model share it."""
        if form not in self._kept:
            self._kept[form] = self.for_timing(form)
        return self._kept[form]

    def keep(self, form: Form, stored: StoredWeight) -> None:
        """From now on this is the weight in that form."""
        if form == "sparse":
            self.sparse = stored
        if self._replaces:
            pack_layer(self.layer, stored)
        elif form != "sparse":
            self._kept[form] = stored

    def forget_forms(self) -> None:
        vars(self).pop("sparse", None)
        self._kept.clear()


def sparsity_of(weight: Tensor) -> float:
    if weight.is_meta:
        return math.nan
    if isinstance(weight, PackedWeight):
        return weight.sparsity
    return 1 - count_nonzero(weight) / weight.numel() if type(weight) is Tensor and weight.numel() else 0


def check_loaded(model: nn.Module) -> None:
    offloaded = offloaded_tensors(model)
    for name, parameter in model.named_parameters():
        if parameter.is_meta and name not in offloaded:
            raise ZeroskipError(f"{name!r} is on the meta device and has no values. Load the model first.")


def layer_weights(
    model: nn.Module, *, saves_memory: bool = False, replaces: bool = False
) -> dict[str, LayerWeight]:
    """With `replaces`, a form that is kept takes the place of the layer's weight, which frees that."""
    ties = tied_weights(model)

    def obstacle(layer: Layer) -> str | None:
        if layer.parameter.is_meta:
            return "a device_map offloads it"
        return f"tied to {ties[layer.name]}" if layer.name in ties else why_unpackable(layer)

    return {
        layer.name: LayerWeight(layer, obstacle(layer), saves_memory, replaces)
        for layer in find_layers(model)
    }
