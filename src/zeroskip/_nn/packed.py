"""A Linear, a Conv2d or a GPT-2 Conv1D that holds its weight packed.

A layer is packed by changing its class in place to a subclass of the one that it had. It so keeps its name,
attributes, hooks and every reference to it, and `isinstance` still holds.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._model.layers import layer_kind
from zeroskip._nn.changes import Replacements
from zeroskip._nn.forms import Form, make_form
from zeroskip._nn.light_weight import READ_ONLY, LightWeight
from zeroskip._nn.route import Choice, Route
from zeroskip._nn.siblings import SharedInput, SharedProduct
from zeroskip._ops.compiled import unpack_traced

# It holds nothing. It lets code that looks for a model's device find it, even if no parameter is left.
ANCHOR = "_anchor"


class PackedLayer(nn.Module):
    _dense_class: ClassVar[type[nn.Module]]
    _forms: dict[Form, StoredWeight]
    _route: Route
    _transposed: bool
    """Whether the dense class stores [in, out]."""
    _shared_input: tuple[SharedInput, int] | None
    _shared_product: tuple[SharedProduct, int] | None
    """Each with this layer's place among its siblings."""

    def forward(self, input: Tensor) -> Tensor:
        if self._shared_input is not None:
            shared, place = self._shared_input
            input = shared.converted(input, place)
        return self._route.run(self, input)

    @property
    def weight(self) -> Tensor:
        if "weight" in self._parameters:  # Only while fx traces, which must see what a dense layer shows.
            return cast(Tensor, self.__getattr__("weight"))
        if is_compiling():
            dense = unpack_traced(self._smallest_form())
            return dense.t() if self._transposed else dense
        return LightWeight(self._smallest_form(), self._transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ZeroskipError(READ_ONLY)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"pattern={self._smallest_form().pattern}"]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made on demand, so pickle could not find it by name.
        return _blank, (self._dense_class,), self.__getstate__()

    def _smallest_form(self) -> StoredWeight:
        return self._forms["sparse"] if "sparse" in self._forms else next(iter(self._forms.values()))

    def _dense_weight(self) -> Tensor:
        """As the dense class stores it."""
        return LightWeight(self._smallest_form(), self._transposed).unpacked()

    def _replace_forms(self, forms: dict[Form, StoredWeight]) -> None:
        if forms != self._forms:
            self._forms = forms
            Replacements.count += 1
            if self._shared_product is not None:
                self._shared_product[0].dissolve()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        anchor = self.get_buffer(ANCHOR)
        self._replace_forms(
            {form: each.to(anchor.device, anchor.dtype) for form, each in self._forms.items()}
        )
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Dense, so that whatever writes or reads a checkpoint gets the one that it expects.
        destination[f"{prefix}weight"] = self._dense_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing_keys, _, errors = rest
        key, old = f"{prefix}weight", self.weight
        super()._load_from_state_dict({k: v for k, v in state_dict.items() if k != key}, prefix, *rest)
        if key not in state_dict:
            missing_keys.append(key)
        elif (new := state_dict[key]).shape != old.shape:
            errors.append(
                f"size mismatch for {key}: {list(new.shape)} given, and the layer has {list(old.shape)}."
            )
        else:
            new = new.unpacked() if isinstance(new, LightWeight) else new
            new = (new.t() if self._transposed else new).to(old.device, old.dtype)
            forms = {form: make_form(form, new) for form in self._forms}
            for form, packed in forms.items():
                packed.saves_memory = self._forms[form].saves_memory
            self._replace_forms(forms)


@cache
def _packed_class(dense_class: Any) -> type[PackedLayer]:
    members = {"_dense_class": dense_class, "__module__": __name__, "__repr__": nn.Module.__repr__}
    return type(f"Packed{dense_class.__name__}", (PackedLayer, dense_class), members)


def _blank(dense_class: Any) -> PackedLayer:
    return object.__new__(_packed_class(dense_class))


def dense_class(module: nn.Module) -> type[nn.Module]:
    return module._dense_class if isinstance(module, PackedLayer) else type(module)


def why_unpackable(module: nn.Module) -> str | None:
    """Why a layer's weight cannot be swapped for a packed one, or None."""
    if isinstance(module, PackedLayer):
        return None
    weight = module._parameters.get("weight")
    if weight is None:
        return "its weight is computed on every call"
    if type(weight.data) is not Tensor or weight.layout != torch.strided or not weight.is_floating_point():
        return "its weight is not an ordinary floating-point tensor"
    if not weight.numel():
        return "its weight is empty"
    base = next(
        kind for kind in type(module).__mro__ if kind in (nn.Linear, nn.Conv2d) or kind.__name__ == "Conv1D"
    )
    for method in ("forward", "_conv_forward"):
        if method in vars(module) or getattr(type(module), method, None) is not getattr(base, method, None):
            return f"{type(module).__name__} has a forward of its own"
    return None


def pack_layer(
    module: nn.Module, forms: Mapping[Form, StoredWeight], route: Route | None = None
) -> PackedLayer:
    """Packs `module` in place. With no route, each call picks a kernel and gives a standard layout."""
    first_form, first = next(iter(forms.items()))
    if not isinstance(module, PackedLayer):
        del module._parameters["weight"]
        module.__class__ = _packed_class(cast(Any, type(module)))
    layer = cast(PackedLayer, module)
    layer.register_buffer(ANCHOR, torch.empty(0, dtype=first.dtype, device=first.device), persistent=False)
    layer._forms = dict(forms)
    layer._route = route or Route(layer, [Choice(first_form)], "standard")
    layer._transposed = layer_kind(layer) == "gpt2_conv1d"
    layer._shared_input = layer._shared_product = None
    return layer


def unpack_layer(layer: PackedLayer) -> None:
    """Gives the layer its class and a dense weight back, in place."""
    weight = nn.Parameter(layer._dense_weight(), requires_grad=False)
    for name in (ANCHOR, "_forms", "_route", "_transposed", "_shared_input", "_shared_product"):
        delattr(layer, name)
    layer.__class__ = layer._dense_class  # type: ignore[assignment]
    layer._parameters = {"weight": weight, **layer._parameters}
