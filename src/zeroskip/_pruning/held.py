"""One weight's zeros, followed through loads, moves and sharding."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zeroskip._pruning.schedule import Ramp
from zeroskip._pruning.zeros import is_blank, is_same_pruning, pruned_zeros
from zeroskip._runtime.shards import Shard, Sharding, Slot
from zeroskip._runtime.subclass import version_of

_MEMORY = 0.5
"""The share of a pruned weight's hidden value that survives each update of the masks."""
_SAMPLES = 251


class HeldWeight:
    """Its tensors are this rank's parts. It keeps no Parameter, which would keep a replaced one alive."""

    def __init__(self, shard: Shard, zeros: Tensor | None, ramp: Ramp | None):
        self.sharding = shard.sharding
        self.zeros = zeros
        """These stay for good."""
        self.ramp = ramp
        self.pruned: Tensor | None = None
        """While a schedule runs: `zeros`, and those that may grow back."""
        self.hidden: Tensor | None = None
        """While a schedule runs: the updates that pruned weights have missed."""
        self._started_blank: bool | None = None
        self._stamp: Any = None
        self._hook: RemovableHandle | None = None

    def has_changed(self, shard: Shard) -> bool:
        """Whether anything but an optimizer's step has written to the weight, or replaced it."""
        if self._stamp is None or shard.sharding != self.sharding:
            return True
        now = _stamp(shard)
        if isinstance(now, Tensor):
            return now.device != self._stamp.device or not torch.equal(now, self._stamp)
        return now != self._stamp

    def read(self, shard: Shard) -> None:
        """Takes the zeros of a weight that is sparse. One that has become dense gets its old zeros back."""
        weight = shard.sharding.gather(shard.values.detach())
        state = [self.zeros, self.pruned, self.hidden]
        fits = weight.shape == self.sharding.shape
        zeros, pruned, hidden = (
            self.sharding.gather(each).to(weight.device) if each is not None and fits else None
            for each in state
        )
        if self._started_blank is None:
            self._started_blank = is_blank(weight)
        found = pruned_zeros(weight, shard.slots, self._started_blank)
        held = zeros if pruned is None else pruned
        if found is not None and (held is None or not is_same_pruning(held, found)):
            zeros, pruned, hidden = found, None, None
        if self.ramp is not None and pruned is None:
            self.ramp.selectors.clear()
        self._keep(shard, zeros, pruned, hidden)

    def advance(self, shard: Shard, share_to_keep: float, group: Any) -> None:
        """Takes the schedule's next mask."""
        assert self.ramp is not None
        values = shard.values.detach()
        weight = values.to(torch.promote_types(values.dtype, torch.float32))
        weight = self.sharding.gather(weight + (0 if self.hidden is None else self.hidden))
        pruned = self.ramp.choose(weight, share_to_keep)
        if group is not None:
            dist.broadcast(pruned.view(torch.uint8), group=group, group_src=0)
        if (zeros := None if self.zeros is None else self.sharding.gather(self.zeros)) is not None:
            pruned |= zeros
        values.copy_(self.sharding.cut(weight.masked_fill(pruned, 0)))
        if share_to_keep:
            self._keep(shard, zeros, pruned, _MEMORY * weight * pruned)
        else:
            self._keep(shard, pruned, None, None)
        self._stamp = _stamp(shard)

    def apply(self, shard: Shard) -> None:
        values = shard.values.detach()
        if self.zeros is not None:
            values.masked_fill_(self.zeros, 0)
        if self.pruned is not None and self.hidden is not None:
            self.hidden.addcmul_(values, self.pruned)
            values.masked_fill_(self.pruned, 0)
        self._stamp = _stamp(shard)

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _keep(self, shard: Shard, *state: Tensor | None) -> None:
        self.sharding = shard.sharding
        self.zeros, self.pruned, self.hidden = (
            None if each is None else self.sharding.cut(each).to(shard.values.device) for each in state
        )
        self.release()
        if shard.is_whole and self.zeros is not None and shard.parameter.requires_grad:
            slot, identity = shard.slots[0], id(shard.parameter)
            self._hook = shard.parameter.register_hook(lambda each: self._masked(each, slot, identity))

    def _masked(self, gradient: Tensor, slot: Slot, identity: int) -> Tensor:
        """Masks during the backward pass, so that clipping does not count the pruned weights."""
        parameter: Any = getattr(*slot, None)
        if id(parameter) != identity or self.zeros is None or gradient.is_sparse:
            return gradient
        if self.has_changed(Shard(parameter, Sharding(parameter.shape), parameter, None)):
            # A checkpoint may have brought other zeros. Then the optimizer's step does the masking.
            held = self.zeros if self.pruned is None else self.pruned
            if held.shape != parameter.shape or not is_same_pruning(
                held.to(parameter.device), parameter == 0
            ):
                return gradient
        # Not a product: under loss scaling a gradient may be infinite.
        return torch.where(self.zeros.to(gradient.device), 0, gradient)


def _stamp(shard: Shard) -> Any:
    """FSDP writes a checkpoint past the version counter, so there some values stand in for it."""
    if not shard.is_whole:
        values = shard.values.detach().flatten()
        return values[:: len(values) // _SAMPLES | 1].clone()
    parameter = shard.parameter
    return id(parameter), parameter.data_ptr(), version_of(parameter), parameter.requires_grad
