import pytest
import torch
import torch.distributed as dist
from model_cases import pruned
from torch import nn

import zeroskip as zs


def check_on_one_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    x = torch.randn(2, 3, 64)
    for pattern, sparsity in (
        ("shuffled:16", 0.75),
        ("vector:16", 0.75),
        ("2:4", None),
        ("unstructured", 0.8),
    ):
        dense = pruned(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48)), pattern, sparsity)
        fast = zs.accelerate(dense, x, goal="memory")
        for dim in (0, 1):
            part = zs.shard(fast[0], None, dim)
            torch.testing.assert_close(part(x), dense[0](x))
            assert part.local.weight.nbytes < 0.7 * fast[0].weight.nbytes
        # Three vectors do not divide among two ranks.
        torch.testing.assert_close(zs.shard(dense[2], None, 0)(dense[0](x)), dense[2](dense[0](x)))
        fast[0], fast[2] = zs.shard(fast[0], dist.group.WORLD, 0, gather=False), zs.shard(fast[2], None, 1)
        assert fast[0](x).shape == (2, 3, 48)
        torch.testing.assert_close(fast(x), dense(x))
    with pytest.raises(zs.ZeroskipError, match="2 ranks do not divide"):
        zs.shard(nn.Linear(5, 4), None, 1)
    dist.destroy_process_group()


def test_two_ranks_give_the_dense_result(tmp_path):
    # Forked, since a spawned process could not import this module by name.
    torch.multiprocessing.start_processes(check_in_fork, (tmp_path / "store",), nprocs=2, start_method="fork")


def check_in_fork(rank, store):
    torch.set_num_threads(1)  # A fork does not inherit the parent's pool of threads.
    check_on_one_rank(rank, store)


@pytest.mark.parametrize(
    ("layer", "dim", "message"),
    [
        (nn.Conv2d(2, 2, 1), 0, "Conv2d"),
        (nn.Linear(2, 2), 2, "dim is 2"),
        (nn.Linear(2, 2), 0, "process group"),
    ],
)
def test_bad_input(layer, dim, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.shard(layer, None, dim)
