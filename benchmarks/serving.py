"""What an accelerated model costs a server, on a GPU in float16: host time, memory, and the worst case.

python benchmarks/serving.py [host] [lengths] [growth] [race]
"""

import argparse
import copy
import gc
import mmap
import random
import statistics
from functools import partial
from pathlib import Path

import torch
from torch import nn

import zeroskip as zs
from zeroskip._bench.environment import device_name
from zeroskip._bench.networks import bert_base, torchvision_network
from zeroskip._bench.random_weights import make_sane
from zeroskip._model.batches import move
from zeroskip._runtime import timer

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
HOST_PATTERNS = {"shuffled:64": 0.75, "vector:8": 0.9, "2:4": None, "128:2:8": None, "unstructured": 0.5}


def tokens(count, features):
    return torch.randn(count, features, device=GPU, dtype=torch.float16)


def pruned(model, pattern, sparsity):
    zs.prune(model, pattern, sparsity, include="*", time_limit=0.05)
    return model.half().eval()


def linear(inputs, outputs, pattern, sparsity=None):
    return pruned(nn.Sequential(nn.Linear(inputs, outputs, device=GPU)), pattern, sparsity)


def host_microseconds(calls):
    """Until the call returns. A turn is too short to fill the GPU's queue, so the host never waits."""
    return timer.race(calls, HOST, rounds=40, count=50, before_turn=lambda _: torch.cuda.synchronize())


def one_call_microseconds(call):
    torch.cuda.synchronize()
    return timer.clock(call, HOST)


def host():
    print("Host time of one eager call of a 4096 x 4096 layer with a bias, standard layout in and out")
    for pattern, sparsity in HOST_PATTERNS.items():
        dense = linear(4096, 4096, pattern, sparsity)
        for count in (1, 16, 128, 2048):
            x = tokens(count, 4096)
            fast = zs.accelerate(dense, x, goal="memory")
            ours, theirs = host_microseconds([partial(fast[0], x), partial(dense[0], x)])
            kernel = zs.explain(fast).layers[0].kernel
            print(
                f"  {pattern:13}{count:5} tokens  {kernel:9}{ours:5.1f} us against nn.Linear's {theirs:5.1f}"
            )


def lengths(layers=32):
    print(f"What a number of tokens that is new adds to a call of {layers} alike 1024 x 1024 layers")
    x = tokens(1024, 1024)
    for pattern, sparsity in HOST_PATTERNS.items():
        model = nn.Sequential(*(linear(1024, 1024, pattern, sparsity) for _ in range(layers)))
        fast, added = zs.accelerate(model, x[:512], goal="memory"), []
        for count in range(300, 1000, 23):
            first, again = (one_call_microseconds(partial(fast, x[:count])) for _ in range(2))
            added.append((first - again) / layers)
        print(f"  {pattern:13}{statistics.median(added):5.0f} us a layer")


def allocated():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def growth():
    print("Memory of an MLP, shuffled:64 at 75%, over calls of 1 to 4096 tokens at random")
    with GPU:
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    x, counts = tokens(4096, 1024), random.Random(0)
    fast = zs.accelerate(pruned(model, "shuffled:64", 0.75), x, goal="memory")
    for done in range(2000, 10_001, 2000):
        each = timer.clock(lambda: fast(x[: counts.randint(1, 4096)]), HOST, 2000)
        print(
            f"  {done:6} calls  GPU {allocated() / 1e6:.2f} MB, reserved "
            f"{torch.cuda.memory_reserved() / 1e6:.0f} MB, host {resident_megabytes():.0f} MB, "
            f"{each:.0f} us a call"
        )


def network(source, batch, pattern, sparsity=None):
    with GPU:
        model = source.build().eval()
    zs.prune(model, pattern, sparsity, time_limit=0.05)
    make_sane(model, lambda count: move(source.example(count), GPU))
    return model.half(), move(source.example(batch), GPU, torch.float16)


RACES = {
    "Linear 10240 to 3072, 2:4, 3072 tokens": lambda: (linear(10240, 3072, "2:4"), tokens(3072, 10240)),
    "Linear 4096 to 4096, 2:4, 1 token": lambda: (linear(4096, 4096, "2:4"), tokens(1, 4096)),
    "Linear 4096 to 4096, unstructured 50%, 256 tokens": lambda: (
        linear(4096, 4096, "unstructured", 0.5),
        tokens(256, 4096),
    ),
    "BERT-base, shuffled:64 75%, 1 x 128": lambda: network(bert_base(128), 1, "shuffled:64", 0.75),
    "BERT-base, shuffled:64 75%, 32 x 128": lambda: network(bert_base(128), 32, "shuffled:64", 0.75),
    "ResNet-18, shuffled:64 25%, batch 1": lambda: network(
        torchvision_network("resnet18"), 1, "shuffled:64", 0.25
    ),
    "ResNet-18, 2:4, batch 32": lambda: network(torchvision_network("resnet18"), 32, "2:4"),
}


def race():
    print("Eager calls by the clock, with goal='speed', against the same model dense")
    for name, build in RACES.items():
        model, x = build()
        dense = copy.deepcopy(model)
        for parameter in dense.parameters():  # cuBLAS itself runs faster on weights that hold zeros.
            parameter.add_((parameter == 0) * torch.randn_like(parameter) * parameter.std().nan_to_num())
        fast = zs.accelerate(model, x)
        # Many short rounds, since the host's speed drifts by more than the 3% that is in question.
        ours, theirs = timer.race([partial(fast, x), partial(dense, x)], GPU, 0.02, rounds=100)
        packed = sum(layer.packed for layer in zs.explain(fast).layers)
        print(f"  {name:52}{ours:8.1f} us against {theirs:8.1f}: {theirs / ours:.2f}x, {packed} packed")


@torch.no_grad()
def main():
    parts = {part.__name__: part for part in (host, lengths, growth, race)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="what to measure; all by default")
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    print(f"{device_name(GPU)}, PyTorch {torch.__version__}")
    for name in chosen:
        torch.manual_seed(0)
        parts[name]()


if __name__ == "__main__":
    main()
