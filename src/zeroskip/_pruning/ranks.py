"""Keeps the copies of an unwrapped model in step, on ranks that may have unequal numbers of batches."""

import itertools
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import model_device
from zeroskip._runtime.shards import ShardFinder, is_fsdp1

Value = TypeVar("Value")

_ARRIVALS = "zeroskip/finetune"
_QUIET_SECONDS = 30.0
_BUCKET = 2**24
_ADVICE = "Call it on every rank, or pass distributed=False to train on this one alone."


def needs_ranks(model: nn.Module) -> bool:
    """Whether there are several ranks, and no wrapper keeps the model in step."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return False
    if any(isinstance(x, nn.parallel.DistributedDataParallel) or is_fsdp1(x) for x in model.modules()):
        return False
    return all(shard.is_whole for shard in ShardFinder(model).find())


class Ranks:
    """Gives every rank the first one's model. Every rank must make the same calls."""

    def __init__(self, model: nn.Module, epochs: int):
        _wait_for_all()
        self.model, self.group = model, dist.group.WORLD
        self.device = torch.device("cuda") if dist.get_backend() == "nccl" else torch.device("cpu")
        if model_device(model).type == "cuda":
            self.device = model_device(model)
        tensors = [*model.parameters(), *model.buffers()]
        trained = sum(each.numel() for each in tensors if each.requires_grad)
        if len(set(self.gather([epochs, len(tensors), sum(x.numel() for x in tensors), trained]))) > 1:
            raise ZeroskipError(f"the ranks gave finetune different models or epochs. {_ADVICE}")
        self._broadcast(tensors, 0)

    def gather(self, values: Sequence[float]) -> list[tuple[float, ...]]:
        """Each rank's values."""
        table = torch.zeros(dist.get_world_size(), len(values), dtype=torch.float64)
        table[dist.get_rank()] = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(table := table.to(self.device))
        return [tuple(row) for row in table.tolist()]

    def first(self, value: Value) -> Value:
        """The first rank's."""
        dist.broadcast_object_list(values := [value], 0, device=self.device)
        return values[0]

    def share_statistics(self, source: int) -> None:
        """Buffers that are not saved are left alone: a cache's shape may depend on the rank's batches."""
        saved = self.model.state_dict().keys()
        self._broadcast((buffer for name, buffer in self.model.named_buffers() if name in saved), source)

    def average_gradients(self, count: int) -> None:
        """Over the `count` ranks that had a batch. A parameter that none of them used keeps no gradient."""
        parameters = list(self.model.parameters())
        uses = zip(*self.gather([each.grad is not None for each in parameters]), strict=True)
        used = [each for each, ranks in zip(parameters, uses, strict=True) if any(ranks)]
        ends = itertools.accumulate(each.numel() for each in used)
        for _, pairs in itertools.groupby(zip(used, ends, strict=True), lambda pair: pair[1] // _BUCKET):
            bucket = [each for each, _ in pairs]
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in bucket]
            flat = torch.cat([each.flatten().to(self.device) for each in gradients]) / count
            dist.all_reduce(flat)
            parts = flat.split([each.numel() for each in bucket])
            for parameter, gradient, part in zip(bucket, gradients, parts, strict=True):
                parameter.grad = gradient.copy_(part.view(gradient.shape))

    def _broadcast(self, tensors: Iterable[Tensor], source: int) -> None:
        for tensor in tensors:
            values = tensor.detach().to(self.device).contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), source)
            tensor.detach().copy_(values)


def _wait_for_all() -> None:
    """Through the store: a collective would be answered by whichever one the other ranks call next."""
    world: Any = dist.group.WORLD
    store, size = world.get_group_store(), world.size()
    goal, start, is_quiet = -(-store.add(_ARRIVALS, 1) // size) * size, time.monotonic(), True
    while (missing := goal - store.add(_ARRIVALS, 0)) > 0:
        waited = time.monotonic() - start
        problem = f"finetune has waited {waited:.0f} s for {missing} of the {size} ranks. {_ADVICE}"
        if waited > store.timeout.total_seconds():
            store.add(_ARRIVALS, -1)
            raise ZeroskipError(problem)
        if is_quiet and waited > _QUIET_SECONDS:
            warnings.warn(problem, stacklevel=4)
            is_quiet = False
        time.sleep(0.01)
