"""What an accelerated model remembers of its planning, and how to take acceleration off again."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from zeroskip._model.layers import resolve_masks
from zeroskip._nn.affine import Affine
from zeroskip._nn.packed import PackedLayer, unpack_layer
from zeroskip._nn.region import Region
from zeroskip._nn.replay import Replay

RECORD = "_zeroskip_record"
"""The attribute of the model."""
DECISION = "_zeroskip_decision"
"""The attribute of each layer, packed or not."""


@dataclass
class Record:
    goal: str
    cuda_graph: bool
    example: Any
    tune_for: list[Any]
    """Examples are kept as descriptions of their shapes, never with their values."""
    frozen: list[str]
    """The parameters that needed no gradient before acceleration froze them all."""
    device_type: str
    caution: int = 0
    """How many plans were passed over because the whole model ran slower with them than dense."""
    microseconds: float | None = None
    dense_microseconds: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Decision:
    pattern: str
    sparsity: float
    kernel: str
    reason: str
    fused: tuple[str, ...] = ()
    layout: str | None = None
    microseconds: float | None = None
    dense_microseconds: float | None = None
    input_zeros: float | None = None


def record_of(model: nn.Module) -> Record | None:
    return vars(model).get(RECORD)


def is_accelerated(model: nn.Module) -> bool:
    return any(isinstance(module, PackedLayer) or DECISION in vars(module) for module in model.modules())


def make_plain(model: nn.Module) -> None:
    """In place: no packed layer, no fused code and no live mask is left."""
    resolve_masks(model)
    modules = list(model.modules())
    for module in modules:
        if isinstance(module, PackedLayer):
            unpack_layer(module)
        for name, value in list(vars(module).items()):
            if isinstance(value, Region | Replay | Decision):
                del vars(module)[name]
        hooks = module._load_state_dict_post_hooks
        for key in [
            key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), Affine)
        ]:
            del hooks[key]
    for module in modules:
        if record := vars(module).pop(RECORD, None):
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(parameter.is_floating_point() and name not in record.frozen)
