"""This process's place among those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from zeroskip._cli.options import Workload
from zeroskip._errors import ZeroskipError


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    on_machine: int = 0

    def placed(self, workload: Workload) -> Workload:
        """On this rank's own GPU."""
        if self.count == 1 or workload.place.type != "cuda":
            return workload
        if ":" in (workload.device or ""):
            raise ZeroskipError("under torchrun each rank takes a GPU of its own. Leave --device out.")
        return replace(workload, device=f"cuda:{self.on_machine}")

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        """In a process group with the others, if there are any."""
        if self.count == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
        # Not after an error: it would wait for the others, which torchrun stops once this one has ended.
        dist.destroy_process_group()


def own_rank(trains: bool) -> Rank:
    index, count, on_machine = (int(os.environ.get(x, 0)) for x in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if count > 1 and not trains and dist.is_torchelastic_launched():
        raise ZeroskipError(
            "only fine-tuning is shared between ranks. Give --train, or run without torchrun."
        )
    return Rank(index, count, on_machine) if count > 1 and trains else Rank()
