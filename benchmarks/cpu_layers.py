"""The CPU kernels against PyTorch's faster dense layout, layer by layer, in float32 at batch 1.

python benchmarks/cpu_layers.py --dlmc FOLDER

FOLDER holds ResNet-50's 90% masks from the Deep Learning Matrix Collection, as .smtx files. A layer
whose mask is missing there is left out of that row.
"""

import argparse
import ctypes
import statistics
from functools import partial
from pathlib import Path

import torch

import zeroskip as zs
from zeroskip._bench.cases import Conv, Linear
from zeroskip._bench.environment import device_name
from zeroskip._formats.patterns import from_matrix
from zeroskip._runtime.native import instruction_set
from zeroskip._runtime.timer import race

ROUNDS, CALLS = 8, 5
STAGES = ((64, 56), (128, 28), (256, 14), (512, 7))
MASKS = (("unstructured", 0.9), ("unstructured", 0.75), ("unstructured", 0.5), ("vector:4", 0.75))


def bottleneck_layers():
    """The three convolutions of each stage's second block, under their names in the collection."""
    for stage, (width, size) in enumerate(STAGES, 1):
        shapes = ((4 * width, width, 1), (width, width, 3), (width, 4 * width, 1))
        for place, (channels, filters, taps) in enumerate(shapes, 1):
            layer = Conv(1, channels, filters, (size, size), (taps, taps))
            yield f"bottleneck_{place}_block_group{stage}_1_1.smtx", layer


def keep_freed_memory():
    """glibc hands large blocks back, and the page faults would double the time of some dense layers."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30), mallopt(mmap_threshold, 2**25)


def microseconds(calls):
    """With warm caches: a call that is not timed opens each turn."""
    return race(list(calls), torch.device("cpu"), rounds=ROUNDS, count=CALLS, before_turn=lambda call: call())


def speed_up(layer, make_mask, *, verbose):
    """Ours takes and gives the standard layout. Dense has unpruned weights, and converts nothing."""
    x, weight = torch.randn(layer.input_shape), torch.randn(layer.weight_shape)
    pruned = weight * make_mask(weight)
    sparse = partial(layer.sparse, x, zs.pack(pruned), "cpu")
    torch.testing.assert_close(sparse(), layer.dense(x, pruned), rtol=1e-4, atol=1e-3)
    dense = [partial(layer.dense, x, weight)]
    if isinstance(layer, Conv):
        last = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
        dense.append(partial(layer.dense, *last))
    else:
        dense.append(partial(torch.mm, weight, x.t().contiguous()))
    ours, *theirs = microseconds([sparse, *dense])
    if verbose:
        print(f"    {layer!s:44}{ours:7.0f} us, dense {min(theirs):6.0f} us  {min(theirs) / ours:.2f}x")
    return min(theirs) / ours


def rows(dlmc):
    """Each row's name, and its layers with their masks."""
    layers = dict(bottleneck_layers())
    if dlmc is not None:
        found = [
            (layer, partial(read_mask, dlmc / name))
            for name, layer in layers.items()
            if (dlmc / name).exists()
        ]
        if not found:
            raise SystemExit(f"{dlmc} holds no mask such as {next(iter(layers))}.")
        yield f"ResNet-50, {len(found)} layers, DLMC masks", found
    for pattern, sparsity in MASKS:
        mask = partial(zs.mask, pattern=pattern, sparsity=sparsity)
        yield (
            f"ResNet-50, {len(layers)} layers, {pattern} {sparsity:.0%}",
            [(each, mask) for each in layers.values()],
        )
    for tokens in (1, 128):
        layer, mask = Linear(3072, 768, tokens), partial(zs.mask, pattern="unstructured", sparsity=0.9)
        yield f"{layer}, unstructured 90%", [(layer, mask)]


def read_mask(path, weight):
    return from_matrix(zs.read_matrix(path) != 0, weight.shape)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dlmc", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--verbose", action="store_true", help="show every layer")
    arguments = parser.parse_args()
    keep_freed_memory()

    print(f"{device_name(torch.device('cpu'))}, {instruction_set().name}, PyTorch {torch.__version__}")
    for threads in arguments.threads:
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        print(f"Threads: {threads}")
        for name, layers in rows(arguments.dlmc):
            if arguments.only in name:
                gains = [speed_up(*each, verbose=arguments.verbose) for each in layers]
                spread = f"  ({min(gains):.2f} to {max(gains):.2f})" if len(gains) > 1 else ""
                print(f"  {name:48}{statistics.geometric_mean(gains):.2f}x{spread}", flush=True)


if __name__ == "__main__":
    main()
