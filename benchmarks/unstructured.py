"""What the suite does not show about the kernels for unstructured weights.

python benchmarks/unstructured.py reorderings DLMC    each of Tetris's two reorderings, on and off
python benchmarks/unstructured.py errors DLMC         float32's error, beside cuDNN's
python benchmarks/unstructured.py transformer DLMC    "csr" on real masks, and on vector masks as sparse
python benchmarks/unstructured.py packing             the time to pack ResNet-50, which needs no GPU

DLMC is a folder with masks of the Deep Learning Matrix Collection.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import zeroskip as zs
from zeroskip._bench.cases import LayerCase, Linear
from zeroskip._bench.data import mask_in, random_tensor, random_weight, sparse_weight
from zeroskip._bench.dense import dense_microseconds
from zeroskip._bench.networks import torchvision_network
from zeroskip._bench.reference import Reference
from zeroskip._bench.suite import select
from zeroskip._bench.sweeps import tetris_rows
from zeroskip._bench.timing import cold_microseconds, copies_for, cudnn_search, float32_precision
from zeroskip._formats import BitmaskWeight, store
from zeroskip._kernels.problem import NO_EPILOGUE
from zeroskip._kernels.tetris import TetrisFamily
from zeroskip._kernels.unstructured.lists import Packing, pack_lists
from zeroskip._kernels.unstructured.tiled import Tiled
from zeroskip._kernels.unstructured.work import Work
from zeroskip._ops import tune
from zeroskip._ops.operation import describe
from zeroskip._runtime.timer import microseconds

GPU = torch.device("cuda", 0)


def float32_cases(folder: Path) -> Iterator[LayerCase]:
    for row in select(list(tetris_rows(folder)), ["tetris/90*fp32"]):
        assert isinstance(row.case, LayerCase)
        yield row.case


def reorderings(folder: Path) -> None:
    """With warm caches, for the likeliest configuration of the paper's mapping and of the others."""
    print("us with: both reorderings, no bank order, no filter groups, neither")
    for case in float32_cases(folder):
        plain, weight = sparse_weight(case, GPU)
        x = random_tensor(case.layer.input_shape, "feature_major", case.dtype, GPU)
        y, reference = case.layer.sparse(x, zs.PackedWeight(weight), "tetris"), Reference(case, x, plain)
        problem = describe(case.layer.operation, x, weight)
        assert isinstance(weight, BitmaskWeight)
        guesses = sorted(TetrisFamily().guesses(Work.of(problem, weight)), key=lambda guess: guess[0])
        ranked = [config for _, config in guesses if isinstance(config, Tiled)]
        for is_the_papers in (True, False):
            best = next(config for config in ranked if (config.mapping.lanes == 1) == is_the_papers)
            times = []
            for groups, banks in itertools.product((True, False), repeat=2):
                config = replace(best, orders_banks=banks, groups_filters=groups)
                call = partial(config.prepare(problem, weight), x, NO_EPILOGUE, y.fill_(torch.nan))
                times.append(microseconds([call], GPU))
                reference.check(y, repr(config))
            print(f"{case.layer}, {best.mapping}:", *(f"{each:.1f}" for each in times), flush=True)


def errors(folder: Path) -> None:
    for case in float32_cases(folder):
        plain, weight = sparse_weight(case, GPU)
        x = random_tensor(case.layer.input_shape, "standard", case.dtype, GPU)
        exact = case.layer.dense(x.double(), plain.double())
        with float32_precision(tf32=False), cudnn_search(True):
            results = case.layer.sparse(x, zs.PackedWeight(weight), "tetris"), case.layer.dense(x, plain)
        ours, cudnn = (float((each - exact).abs().max()) for each in results)
        print(f"{case.layer}: worst error {ours:.2e}, cuDNN's {cudnn:.2e}", flush=True)


def transformer(folder: Path) -> None:
    """float16 and 256 tokens in feature-major order, with cold caches."""
    for path in sorted(folder.rglob("0.9/body_encoder_layer_0_*.smtx")):
        real = mask_in(path).to(GPU)
        layer, weight = (
            Linear(len(real), real.shape[1], 256),
            random_weight(tuple(real.shape), torch.float16, GPU),
        )
        masks = {
            "real": real,
            **{name: zs.mask(weight, name, 0.9) for name in ("vector:2", "vector:8", "vector:32")},
        }
        dense = min(dense_microseconds(layer, torch.float16, False, GPU).values())
        times = [f"{name} {csr_microseconds(layer, weight * mask):.1f}" for name, mask in masks.items()]
        print(f"{layer}, us: cuBLAS {dense:.1f}", *times, sep=", ", flush=True)


def csr_microseconds(layer: Linear, plain: Tensor) -> float:
    weight = store(plain, "unstructured")
    x = random_tensor(layer.input_shape, "feature_major", plain.dtype, GPU)
    tune(layer.operation._replace(kernel="csr"), x, weight)
    y = layer.sparse(x, zs.PackedWeight(weight), "csr")
    Reference(LayerCase(layer, None), x, plain).check(y, "csr")
    copies = range(copies_for(weight.nbytes + x.nbytes + y.nbytes, GPU))
    calls = [partial(layer.sparse, x.clone(), zs.PackedWeight(weight.to(copy=True)), "csr") for _ in copies]
    for call in calls:
        call()
    return cold_microseconds(calls, GPU)


def packing() -> None:
    """At 90% and on the CPU, in the paper's mapping, whose bank order is the slowest step."""
    model = torchvision_network("resnet50").build()
    weights = [each.weight.detach() for each in model.modules() if isinstance(each, torch.nn.Conv2d)]
    pruned = [each * zs.mask(each, "unstructured", 0.9) for each in weights]
    start = time.perf_counter()
    for weight in pruned:
        taps = tuple(9 * r + s for r in range(weight.shape[2]) for s in range(weight.shape[3]))
        packed = store(weight, "unstructured")
        assert isinstance(packed, BitmaskWeight)
        pack_lists(packed, Packing(4, 1, 32, 1, 1, 1, 64, 81, taps, 4, True, True))
    print(f"{len(pruned)} layers in {time.perf_counter() - start:.1f} s on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    with_masks = {each.__name__: each for each in (reorderings, errors, transformer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=[*with_masks, "packing"])
    parser.add_argument("folder", type=Path, nargs="?")
    options = parser.parse_args()
    if options.what == "packing":
        packing()
    elif options.folder is None:
        parser.error(f"{options.what} needs the folder of masks")
    else:
        print(torch.cuda.get_device_name(GPU))
        with_masks[options.what](options.folder)
