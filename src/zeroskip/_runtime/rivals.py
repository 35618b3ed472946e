"""What the benchmarks' rivals need of PyTorch's private names."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor


@contextmanager
def freezing() -> Iterator[None]:
    """What torch.compile builds inside treats weights as constants."""
    inductor, dynamo = (importlib.import_module(f"torch.{name}.config") for name in ("_inductor", "_dynamo"))
    # Models of one class share a limit of recompilations, past which a rival would silently run uncompiled.
    with inductor.patch(freezing=True), dynamo.patch(recompile_limit=dynamo.accumulated_recompile_limit):
        yield


def tuned_cusparselt(weight: Tensor, right: Tensor) -> Callable[[], Callable[[Tensor], Tensor]]:
    """A maker of products `weight @ right`, each with a compressed weight of its own."""
    search = importlib.import_module("torch._C")._cusparselt.mm_search
    algorithm, splits, mode, *_ = search(torch._cslt_compress(weight), right, None, None, None, False)
    settings = {"alg_id": algorithm, "split_k": splits, "split_k_mode": int(mode)}
    return lambda: partial(torch._cslt_sparse_mm, torch._cslt_compress(weight), **settings)


def cusparselt_algorithms(
    weight: Tensor, dtype: torch.dtype
) -> tuple[Tensor, list[Callable[[Tensor, Tensor], Tensor]]]:
    """The compressed weight, and a product `x @ weight.T` for each algorithm that the library may have."""

    def product(algorithm: int, x: Tensor, compressed: Tensor) -> Tensor:
        return torch._cslt_sparse_mm(compressed, x.t(), out_dtype=dtype, alg_id=algorithm).t()

    return torch._cslt_compress(weight), [partial(product, algorithm) for algorithm in range(12)]


def triton_bsr_product(weight: Tensor, right: Tensor) -> Tensor:
    return importlib.import_module("torch.sparse._triton_ops").bsr_dense_mm(weight, right)
