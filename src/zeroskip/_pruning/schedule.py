"""Gradual pruning: when the masks are chosen, and which."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import as_matrix, from_matrix
from zeroskip._model.layers import Layer
from zeroskip._model.tensors import live_masks, normed_tensors
from zeroskip._pruning.masks import Selector, Target
from zeroskip._pruning.targets import Names, Sparsity, select_layers, unwrap
from zeroskip._runtime.shards import Slot, is_fsdp1

_UPDATES = 25


@dataclass(frozen=True)
class Schedule:
    """Gradual pruning for `hold_masks` and `finetune`: sparsity rises on a cubic curve, then the masks stay.

    Zeros that the model already has stay, and the curve starts from them.

    Args:
        pattern, sparsity, exclude, include: as for `prune`.
        steps: the optimizer steps that the rise takes.
        start: the optimizer steps before it begins.
        every: the optimizer steps between two choices of the masks. By default there are 25 choices.
    """

    pattern: str
    sparsity: Sparsity = None
    _: KW_ONLY
    steps: int
    start: int = 0
    every: int | None = None
    exclude: Names = ()
    include: Names = ()

    def __post_init__(self) -> None:
        every = 1 if self.every is None else self.every
        for name, value, least in (("steps", self.steps, 1), ("start", self.start, 0), ("every", every, 1)):
            if not isinstance(value, int) or value < least:
                raise ZeroskipError(
                    f"the schedule's {name} is {value!r}. It must be an int, {least} or more."
                )


def share_to_keep(schedule: Schedule, steps: int) -> float | None:
    """The share of the way still to go that is left after this step's new masks. None if it has none."""
    done, every = steps - schedule.start, schedule.every or max(1, schedule.steps // _UPDATES)
    if not 0 < done <= schedule.steps or (done % every and done != schedule.steps):
        return None
    before = (done - 1) // every * every
    return ((schedule.steps - done) / (schedule.steps - before)) ** 3


class Ramp:
    """One layer's way to its target."""

    def __init__(self, layer: Layer, target: Target):
        self.reshape, self.groups, self.target = layer.reshape, layer.groups, target
        self.slot, self.length = _slot_of(layer), None
        """Under weight_norm the slot holds the direction, and `length` is the other parameter's."""
        if layer.attribute in normed_tensors(layer.module):
            module, name = self.slot
            self.length = module, "original0" if name == "original1" else f"{layer.attribute}_g"
        self.selectors: list[Selector] = []
        self.to_go = 1.0

    def choose(self, weight: Tensor, share_to_keep: float) -> Tensor:
        """The zeros that the weight should have next."""
        oriented = self.reshape.to_weight(weight)
        parts = as_matrix(oriented).square().chunk(self.groups)
        if not self.selectors:
            # With no time limit the search is deterministic, so ranks agree even without a broadcast.
            self.selectors = [Selector(part, self.target, oriented.shape[1], torch.inf) for part in parts]
            pairs = zip(self.selectors, parts, strict=True)
            sparsity = 1 - torch.cat([each.whole_vectors(part > 0) for each, part in pairs]).float().mean()
            self.to_go = min(self.to_go, max(0, 1 - float(sparsity) / (self.target.sparsity or 1)))
        self.to_go *= share_to_keep
        kept = []
        for selector, part in zip(self.selectors, parts, strict=True):
            selector.regroup(part)
            kept.append(selector.select(part, 1 - self.to_go))
        return ~self.reshape.to_module(from_matrix(torch.cat(kept), oriented.shape)).contiguous()


def plan_ramps(model: Any, schedule: Schedule) -> dict[Slot, Ramp]:
    if not isinstance(schedule, Schedule):
        raise ZeroskipError(
            f"the schedule is a {type(schedule).__name__}. Pass one like "
            "zs.Schedule('shuffled:64', 0.75, steps=1000)."
        )
    inner: Any = unwrap(model)
    with inner.summon_full_params(inner, writeback=False) if is_fsdp1(inner) else nullcontext():
        inner = inner.module if is_fsdp1(inner) else inner
        selection = select_layers(inner, schedule.sparsity, schedule.exclude, schedule.include)
        targets = selection.targets(schedule.pattern, schedule.sparsity)
        ramps = [Ramp(layer, target) for layer, target in targets.items()]
    if not selection.chosen:
        raise ZeroskipError(
            f"the schedule would prune no layer: {selection.left_dense}. Name some in `include`."
        )
    if masked := [x.name for x in selection.chosen if is_parametrized(x.module) and live_masks(x.module)]:
        raise ZeroskipError(
            f"layer {masked[0]!r} has a live mask from torch.ao.pruning. Make it permanent first, with "
            "squash_mask."
        )
    return {ramp.slot: ramp for ramp in ramps}


def _slot_of(layer: Layer) -> Slot:
    """Where its parameter lies once live masks are removed."""
    places = ((module, name) for module in layer.module.modules() for name in module._parameters)
    found = (place for place in places if getattr(*place) is layer.parameter)
    module, name = next(found, (layer.module, layer.attribute))
    return module, name.removesuffix("_orig")
