"""Which tensors of a model are the weights of layers, and of what kind."""

import inspect
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, cast

from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.reshape import Reshape
from zeroskip._model.tensors import current_tensor, has_tensor, stored_tensor

LayerKind = Literal[
    "linear",
    "gpt2_conv1d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "attention",
    "recurrent",
    "experts",
]

_KINDS: dict[LayerKind, Any] = {
    "linear": nn.Linear,
    "conv1d": nn.Conv1d,
    "conv2d": nn.Conv2d,
    "conv3d": nn.Conv3d,
    "conv_transpose": nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d,
    "attention": nn.MultiheadAttention,
    "recurrent": nn.RNNBase | nn.RNNCellBase,
}
EXPERTS = re.compile(r"[Ee]xpert|Mo[Ee]|MOE|(^|[._])moe")
_NO_WEIGHT = re.compile(r"bias|embed|token|prompt|queries|latents|keys|scale|table|(^|_)pos(_|$)")
_SEEN = "_zeroskip_transposed"


def layer_kind(module: nn.Module) -> LayerKind | None:
    """What kind of layer `module` is by its class, subclasses included, or None."""
    # By name, so that transformers need not be imported.
    if hasattr(module, "nf") and any(base.__name__ == "Conv1D" for base in type(module).__mro__):
        return "gpt2_conv1d"
    return next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), None)


@dataclass(frozen=True)
class Layer:
    """One weight. It has its module's name, or the tensor's own if that is not `weight`."""

    name: str
    module: nn.Module
    kind: LayerKind
    attribute: str = "weight"

    @property
    def weight(self) -> Tensor:
        """[out, in] or [out, in / groups, height, width], detached, as the module's next call would use it.

        For a plain Linear or Conv2d this is a view: writing to it changes the layer.
        """
        tensor = current_tensor(self.module, self.attribute)
        return self._reshape_of(tensor).to_weight(tensor)

    @property
    def parameter(self) -> Tensor:
        """What training updates."""
        return stored_tensor(self.module, self.attribute)

    @property
    def reshape(self) -> Reshape:
        return self._reshape_of(self.parameter)

    def _reshape_of(self, tensor: Tensor) -> Reshape:
        """A Conv1d has a height of 1, a Conv3d's depth is part of its height, and experts are groups."""
        if len(own := tuple(tensor.shape)) < 2:  # A library has flattened it.
            return Reshape(own, own)
        rows, columns, *taps = (own[0] * own[1], own[2]) if self.kind == "experts" else own
        taps = [math.prod(taps[:-1]), taps[-1]] if taps else []
        if groups := self.groups * self.is_transposed:
            rows, columns = groups * columns, rows // groups
        return Reshape(own, (rows, columns, *taps), groups)

    @property
    def bias(self) -> Tensor | None:
        name = self.attribute.replace("weight", "bias")
        has_bias = name != self.attribute and isinstance(getattr(self.module, name, None), Tensor)
        return current_tensor(self.module, name) if has_bias else None

    @property
    def is_conv(self) -> bool:
        return self.kind.startswith("conv")

    @property
    def has_kernels(self) -> bool:
        """Whether sparse kernels run this kind of layer."""
        return self.kind in ("linear", "gpt2_conv1d", "conv1d", "conv2d", "attention")

    @property
    def groups(self) -> int:
        """Runs of rows, each with inputs of its own."""
        if self.kind == "experts":
            return len(self.parameter)
        return cast(int, self.module.groups) if self.is_conv else 1

    @property
    def is_depthwise(self) -> bool:
        return self.is_conv and 1 < self.groups == self.module.in_channels

    @property
    def is_plain(self) -> bool:
        """Whether the weight is an ordinary parameter, not computed by a hook or a parametrization."""
        return self.module._parameters.get(self.attribute) is not None

    @property
    def is_transposed(self) -> bool:
        """Whether the module has the inputs before the outputs."""
        if self.kind == "experts":
            return _are_experts_transposed(self.module, self.attribute)
        return self.kind in ("gpt2_conv1d", "conv_transpose")

    def note_transposed(self, is_transposed: bool) -> None:
        """For experts, whose class does not tell. The module keeps it for `save` and `accelerate`."""
        if self.kind == "experts" and is_transposed != self.is_transposed:
            vars(self.module).setdefault(_SEEN, {})[self.attribute] = is_transposed


def check_model(model: object, name: str = "the model") -> None:
    if not isinstance(model, nn.Module):
        raise ZeroskipError(f"{name} must be a torch.nn.Module, not a {type(model).__name__}.")


def find_layers(model: nn.Module) -> list[Layer]:
    """The model's layers in the order of definition. One that is registered twice is listed once."""
    check_model(model)
    layers = []
    for path, module in model.named_modules():
        kind = layer_kind(module) or "experts"
        # A subclass may have done away with a weight, or may set it only as it runs.
        for attribute in filter(partial(has_tensor, module), _weight_attributes(path, module, kind)):
            name = path if attribute == "weight" else f"{path}.{attribute}".lstrip(".")
            layers.append(Layer(name, module, kind, attribute))
    return layers


def _weight_attributes(path: str, module: Any, kind: LayerKind) -> list[str]:
    if kind == "attention":
        return ["in_proj_weight"] if module._qkv_same_embed_dim else [f"{x}_proj_weight" for x in "qkv"]
    if kind == "recurrent":
        names = getattr(module, "_flat_weights_names", ("weight_ih", "weight_hh"))
        return [name for name in names if name.startswith("weight")]
    if kind != "experts":
        return ["weight"]
    return [
        name
        for name, tensor in module._parameters.items()
        if tensor is not None
        and not nn.parameter.is_lazy(tensor)
        and tensor.is_floating_point()
        and tensor.ndim == 3
        and min(tensor.shape) > 1
        and not _NO_WEIGHT.search(name)
        and not isinstance(module, nn.utils.parametrize.ParametrizationList)
        and (
            EXPERTS.search(f"{path.rpartition('.')[2]}.{name}.{type(module).__name__}")
            or getattr(module, "num_experts", None) == len(tensor)
        )
    ]


def _are_experts_transposed(module: Any, attribute: str) -> bool:
    """Whether they are [experts, in, out]. It tells only the axis that a pattern runs along."""
    if isinstance(
        said := vars(module).get(_SEEN, {}).get(attribute, getattr(module, "is_transposed", None)), bool
    ):
        return said
    if {"gate_up_proj", "down_proj"} <= module._parameters.keys():
        return module.gate_up_proj.shape[1] != 2 * module.down_proj.shape[2]
    return _reads_as_transposed(getattr(type(module), "forward", None), attribute)


@lru_cache(maxsize=256)
def _reads_as_transposed(forward: Any, attribute: str) -> bool:
    """A guess from the text of `forward`, for where no data has shown it."""
    try:
        source, own = inspect.getsource(forward), rf"self\.{re.escape(attribute)}\b(\[[^]]*\])?"
    except (OSError, TypeError):
        return False
    if found := re.search(rf"einsum\(\s*.[^,]*,[\w ]*(\w) *->([\w. ]*).,([^()]|\([^()]*\))*{own}", source):
        return found[1] in found[2]
    return ("linear(" in source) == bool(re.search(rf"{own}\.(T|mT|t|transpose|permute)\b", source))


def leading_embedding(model: nn.Module) -> nn.Embedding | None:
    """The embedding that is defined before the model's first layer, if there is one."""
    first = next((x for x in model.modules() if layer_kind(x) or isinstance(x, nn.Embedding)), None)
    return first if isinstance(first, nn.Embedding) else None


def tied_weights(model: nn.Module) -> dict[str, str]:
    """For each layer that shares its weight's memory with another module, that other tensor's name."""
    holders: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            holders[memory_key(parameter)].append((module, name))
    tied = {}
    for layer in find_layers(model):
        own = set(layer.module.modules())
        if others := [name for module, name in holders[memory_key(layer.parameter)] if module not in own]:
            tied[layer.name] = others[0]
    return tied


def memory_key(tensor: Tensor) -> object:
    """Equal for tensors that are tied."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_sparse or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr()
