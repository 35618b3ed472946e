"""Keeps pruned weights at zero while a model trains, and prunes it gradually."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import as_matrix, from_matrix
from zeroskip._model.layers import Layer, find_layers
from zeroskip._pruning.masks import Selector, Target
from zeroskip._pruning.targets import Names, Sparsity, select_layers, unwrap

_UPDATES = 25
_MEMORY = 0.5
"""The share of a pruned weight's hidden value that survives each update of the masks."""


@dataclass(frozen=True)
class Schedule:
    """Gradual pruning for `hold_masks` and `finetune`: sparsity rises on a cubic curve, then the masks stay.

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


@contextmanager
def hold_masks(model: nn.Module, *, schedule: Schedule | None = None) -> Iterator[None]:
    """Inside the block, the zeros of the model's Linear and conv weights stay exactly zero.

    Gradients are masked, and so are the weights after every optimizer step. Nothing stays attached to the
    model afterwards. Under DistributedDataParallel, wrap the model first and pass the wrapper.

    Args:
        model: a pruned model, or any model if there is a schedule.
        schedule: prunes gradually as the optimizer steps. Until it ends, pruned weights may grow back.
    """
    holder = _Holder(model, schedule)
    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_post_hook(holder.after_step))
        for held in holder.weights:
            if held.parameter.requires_grad:
                hooks.enter_context(held.parameter.register_hook(held.mask_gradient))
        try:
            yield
        finally:
            holder.apply()
    if schedule is not None and holder.steps < schedule.start + schedule.steps:
        warnings.warn(
            f"training ended after {holder.steps} optimizer steps, but the schedule needs "
            f"{schedule.start + schedule.steps}: the model has not reached its pattern and sparsity.",
            stacklevel=3,
        )


class _HeldWeight:
    """One weight and its zeros. While `hidden` exists, it collects the updates that pruned weights miss."""

    def __init__(self, layer: Layer, target: Target | None = None):
        self.layer, self.target = layer, target
        self.parameter = layer.module.get_parameter("weight")
        self.pruned = self.parameter.detach() == 0
        self.hidden: Tensor | None = None
        self.selectors: list[Selector] = []

    def mask_gradient(self, gradient: Tensor) -> Tensor:
        if self.hidden is not None:
            return gradient
        # Not a product: under loss scaling a gradient may be infinite.
        return torch.where(self.pruned.to(gradient.device), 0, gradient)

    def apply(self) -> None:
        weight = self.parameter.detach()
        self.pruned = self.pruned.to(weight.device)
        if self.hidden is not None:
            self.hidden = self.hidden.to(weight.device).addcmul_(weight, self.pruned)
        weight.masked_fill_(self.pruned, 0)

    def choose(self, progress: float) -> tuple[Tensor, Tensor]:
        """The weight with its hidden values, and the zeros that it should have at this point."""
        assert self.target is not None
        weight = self.parameter.detach()
        whole = weight.float() + (0 if self.hidden is None else self.hidden)
        oriented = self.layer.oriented(whole)
        parts = as_matrix(oriented).square().chunk(self.layer.groups)
        if not self.selectors:
            # With no time limit the search is deterministic, so ranks agree even without a broadcast.
            self.selectors = [Selector(part, self.target, oriented.shape[1], torch.inf) for part in parts]
        kept = []
        for selector, part in zip(self.selectors, parts, strict=True):
            selector.regroup(part)
            kept.append(selector.select(part, progress))
        return whole, ~self.layer.oriented(from_matrix(torch.cat(kept), oriented.shape)).contiguous()

    def adopt(self, whole: Tensor, pruned: Tensor, final: bool) -> None:
        self.pruned.copy_(pruned)
        self.parameter.detach().copy_(whole.masked_fill(pruned, 0))
        self.hidden = None if final else _MEMORY * whole * pruned


class _Holder:
    def __init__(self, model: nn.Module, schedule: Schedule | None):
        if schedule is not None and not isinstance(schedule, Schedule):
            raise ZeroskipError(
                f"the schedule is a {type(schedule).__name__}. Pass one like "
                "zs.Schedule('shuffled:64', 0.75, steps=1000)."
            )
        self.schedule, self.steps = schedule, 0
        self.group = model.process_group if isinstance(model, nn.parallel.DistributedDataParallel) else None
        inner = unwrap(model)
        targets = {} if schedule is None else _scheduled_targets(inner, schedule)
        # A weight that is all zero was initialised so, not pruned, and must be free to learn.
        plain = [layer for layer in find_layers(inner) if layer.is_plain]
        layers = [x for x in plain if x in targets or 0 < x.weight.count_nonzero() < x.weight.numel()]
        distinct = {id(layer.module.weight): layer for layer in layers}.values()
        self.weights = [_HeldWeight(layer, targets.get(layer)) for layer in distinct]
        self.scheduled = [held for held in self.weights if held.target is not None]
        self.clock: Optimizer | None = None
        self.parameters = {id(parameter) for parameter in inner.parameters()}

    def apply(self) -> None:
        for held in self.weights:
            held.apply()

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.apply()
        # Several optimizers may share a model, or train other models. The first one of ours keeps time.
        owned = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        if self.clock is None and not self.parameters.isdisjoint(owned):
            self.clock = optimizer
        if optimizer is self.clock and self.schedule is not None:
            self.steps += 1
            self._follow(self.schedule)

    def _follow(self, schedule: Schedule) -> None:
        done = self.steps - schedule.start
        every = schedule.every or max(1, schedule.steps // _UPDATES)
        if not 0 < done <= schedule.steps or (done % every and done != schedule.steps):
            return
        for held in self.scheduled:
            whole, pruned = held.choose(1 - (1 - done / schedule.steps) ** 3)
            if self.group is not None:
                dist.broadcast(pruned.view(torch.uint8), group=self.group, group_src=0)
            held.adopt(whole, pruned, final=done == schedule.steps)


def _scheduled_targets(model: nn.Module, schedule: Schedule) -> dict[Layer, Target]:
    selection = select_layers(model, schedule.sparsity, schedule.exclude, schedule.include)
    if not selection.chosen:
        raise ZeroskipError(
            f"the schedule would prune no layer: {selection.left_dense}. Name some in `include`."
        )
    if masked := [layer.name for layer in selection.chosen if not layer.is_plain]:
        raise ZeroskipError(
            f"layer {masked[0]!r} has a live mask from PyTorch's own pruning. Make it permanent first, "
            "with torch.nn.utils.prune.remove or squash_mask."
        )
    return selection.targets(schedule.pattern, schedule.sparsity)
