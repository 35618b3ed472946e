"""Two ranks that train on different data. The argument is a folder to meet in."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pruning_models import cnn, images, mlp, zero_share
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import zeroskip as zs

child = os.fork()  # The imports take longer than the training.
folder, rank = sys.argv[1], int(child == 0)
meeting = f"file://{folder}/meeting"
dist.init_process_group("gloo", meeting, timedelta(seconds=60), rank=rank, world_size=2)
mesh, WHOLE = init_device_mesh("cpu", (2,)), StateDictOptions(full_state_dict=True)
torch.manual_seed(0)
data = [(torch.randn(8, 12), torch.randint(6, (8,))) for _ in range(8)]
batches = [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in data]
halves = [(x[:4], y[:4]) for x, y in data]
dense = mlp(12, 31, 32, 32, 6)


def fsdp2(model):
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(**options):
    return lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def pruned(pattern):
    model = copy.deepcopy(dense)
    zs.prune(model, pattern, 0.5)
    model[4].weight.data[:16] = 0  # Alone, one rank's part would look like an initialisation.
    return model


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(next(model.parameters()).dtype)), y).backward()
        optimizer.step()


def check(model, start):
    """Against one process in float64 that masks its own gradients."""
    wanted = copy.deepcopy(start).double()
    for parameter in wanted.parameters():
        parameter.register_hook((parameter != 0).mul)
    train(wanted, data[:3])
    for name, got in get_model_state_dict(model, options=WHOLE).items():
        torch.testing.assert_close(got, wanted.state_dict()[name].float())
        assert torch.equal(got == 0, wanted.state_dict()[name] == 0)


def check_alike(value):
    dist.all_gather_object(both := [None, None], value)
    torch.testing.assert_close(*both, rtol=0, atol=0)


def distilled(wrap):
    """With no zeros, whose gradients count in the clipping of a sharded model alone."""
    model = copy.deepcopy(dense)
    model[2].weight.data /= 2
    zs.finetune(model := wrap(model), batches[:2], teacher=dense)
    return get_model_state_dict(model, options=WHOLE)


first, second = pruned("2:4"), pruned("unstructured")
distilled_unwrapped = distilled(lambda model: model)
nested = ModuleWrapPolicy([torch.nn.Linear])
ddp = torch.nn.parallel.DistributedDataParallel
for wrap in (ddp, fsdp2, fsdp1(), fsdp1(use_orig_params=True), fsdp1(auto_wrap_policy=nested)):
    with zs.hold_masks(model := copy.deepcopy(first)):
        train(model := wrap(model), batches[:3])
        check(model, first)
        set_model_state_dict(model, copy.deepcopy(second.state_dict()), options=WHOLE)
        train(model, batches[:3])
    check(model, second)

    with zs.hold_masks(model := wrap(copy.deepcopy(first))):
        train(model, batches[:3])
    check(model, first)

    model = wrap(copy.deepcopy(dense))
    zs.finetune(
        model, batches, lr=0.02, schedule=zs.Schedule("shuffled:4", {"2": 24 / 31, "4": 0.5}, steps=6)
    )
    state = get_model_state_dict(model, options=WHOLE)
    assert [round(zero_share(state[f"{index}.weight"]), 2) for index in "024"] == [0, 0.77, 0.5]
    check_alike(state)

    torch.testing.assert_close(distilled(wrap), distilled_unwrapped)

# Unequal shares, of which one may be empty, give the steps that one process would take on the joined batches.
for shares, joined in (((3, 1), [data[0], *halves[1:3]]), ((2, 0), halves[:2])):
    model, alone = copy.deepcopy(second if rank else first), copy.deepcopy(first)
    report = zs.finetune(model, batches[: shares[rank]], epochs=2, lr=0.01)
    assert report.steps == zs.finetune(alone, joined, epochs=2, lr=0.01, distributed=False).steps
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    check_alike([model.state_dict(), report.losses])

torch.manual_seed(rank)
teacher = cnn()
model, schedule = copy.deepcopy(teacher), zs.Schedule("shuffled:4", 0.5, steps=4, budget=True)
own = iter(images(8 + 8 * rank).split(4))
report = zs.finetune(model, own, teacher=teacher, epochs=2, schedule=schedule, autocast=torch.float16)
check_alike([model.state_dict(), report.losses])

with pytest.raises(zs.ZeroskipError, match="do not fit" if rank else "rank 1 failed"):
    zs.finetune(mlp(), [(torch.ones(2, 12), torch.arange(2 + rank))])
with pytest.raises(zs.ZeroskipError, match="different models"):
    zs.finetune(mlp(12, 6 + rank), batches)
with pytest.raises(zs.ZeroskipError, match="SyncBatchNorm"):
    zs.finetune(torch.nn.SyncBatchNorm(12), batches[rank:])

if rank == 0:
    (store := dist.group.WORLD.get_group_store()).set_timeout(timedelta(seconds=0.1))
    with pytest.raises(zs.ZeroskipError, match="distributed=False"):
        zs.finetune(mlp(), batches)
    store.set_timeout(timedelta(seconds=60))
dist.barrier()
check_alike(zs.finetune(mlp(), batches[:1]).losses)
dist.destroy_process_group()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
