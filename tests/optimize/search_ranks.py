"""Two ranks that search together, each with a share to train on. The argument is a folder to meet in."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from search_cases import classifier, dictate_gains, labelled, samples

import zeroskip as zs
from zeroskip._optimize import search

child = os.fork()  # The imports take longer than the search.
rank = int(child == 0)
dist.init_process_group(
    "gloo", f"file://{sys.argv[1]}/meeting", timedelta(seconds=120), rank=rank, world_size=2
)
dictate_gains(patches := pytest.MonkeyPatch())
patches.setattr(search, "_TRIALS", 1)
model, data, train = classifier(), labelled(600), labelled(400 + 200 * rank, seed=2 + rank, size=100)

with pytest.raises(zs.ZeroskipError, match="`train` is empty"):
    zs.optimize(model, data, train=[] if rank else train)

fast = zs.optimize(model, data, max_drop=10, train=train)
dist.all_gather_object(both := [None, None], (fast(samples(20, seed=7)[0]), str(zs.explain(fast).search)))
torch.testing.assert_close(both[0][0], both[1][0])
assert both[0][1] == both[1][1]
assert zs.explain(fast).search.chosen.name.endswith("fine-tuned")
dist.destroy_process_group()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
