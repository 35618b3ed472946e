"""What PyTorch and NVIDIA's libraries make of the same sparse Linear weight, each in its own layout."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from zeroskip._bench.cases import LayerCase, Linear
from zeroskip._bench.data import random_tensor
from zeroskip._bench.eight_bit_rivals import eight_bit_rivals
from zeroskip._bench.reference import Reference
from zeroskip._bench.timing import cold_microseconds, copies_for
from zeroskip._formats.patterns import parse_pattern
from zeroskip._kernels.layout import Layout
from zeroskip._runtime.rivals import triton_bsr_product, tuned_cusparselt

Product = Callable[[Tensor], Tensor]
"""Takes [tokens, in] and gives [tokens, out], with a copy of the weight of its own."""
Rival = Callable[[Tensor, Tensor], Callable[[], Product]]
"""Gets the pruned weight and an input to tune on, and gives a maker of products."""


def rival_microseconds(case: LayerCase, weight: Tensor) -> dict[str, float | str]:
    """The checked time of each library that applies, or else why it failed."""
    found: dict[str, float | str] = {}
    floats = (
        (name, partial(_time, case, weight, rival, layout))
        for name, rival, layout in _applicable(case, weight.device)
    )
    for name, time in eight_bit_rivals(case, weight) if case.rounded_dtype else floats:
        try:
            with warnings.catch_warnings(action="ignore"):  # They all warn of being prototypes.
                found[name] = time()
        except Exception as error:  # Each has limits of its own on shapes, dtypes and versions.
            found[name] = f"{type(error).__name__}: {str(error).strip()[:200]}"
    return found


def _applicable(case: LayerCase, device: torch.device) -> Iterator[tuple[str, Rival, Layout]]:
    if not isinstance(case.layer, Linear):
        return
    pattern = parse_pattern(case.pattern or "unstructured")
    if pattern.kind in ("2:4", "V:2:M") and device.type == "cuda":
        yield "cuSPARSELt, tuned", _cusparselt, "standard"
    elif pattern.kind == "block" and device.type == "cuda":
        yield "torch BSR", partial(_bsr, pattern.rows), "feature_major"
    else:
        yield "cuSPARSE CSR" if device.type == "cuda" else "torch CSR", _csr, "feature_major"


def _time(case: LayerCase, weight: Tensor, rival: Rival, layout: Layout) -> float:
    layer, device = case.layer, weight.device
    new_input = partial(random_tensor, layer.input_shape, layout, case.dtype, device)
    x = new_input()
    new_product = rival(weight, new_input())
    # cuSPARSE rounds partial sums to half precision, which is its own choice and no fault.
    Reference(case, x, weight, slack=8).check(new_product()(x), "it")
    elements = int(weight.count_nonzero()) + x.numel() + math.prod(layer.output_shape)
    copies = copies_for(elements * x.itemsize, device)
    return cold_microseconds([partial(new_product(), new_input()) for _ in range(copies)], device)


def _csr(weight: Tensor, x: Tensor) -> Callable[[], Product]:
    csr = weight.to_sparse_csr()
    csr = torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape)
    return lambda: partial(_weight_first, torch.mm, csr.clone())


def _bsr(size: int, weight: Tensor, x: Tensor) -> Callable[[], Product]:
    return lambda: partial(_weight_first, triton_bsr_product, weight.to_sparse_bsr((size, size)))


def _weight_first(multiply: Callable[[Tensor, Tensor], Tensor], weight: Tensor, x: Tensor) -> Tensor:
    return multiply(weight, x.t()).t()


def _cusparselt(weight: Tensor, x: Tensor) -> Callable[[], Product]:
    tokens = len(x)
    # It takes whole runs of 8 tokens. The padding is not charged to it.
    padded = partial(torch.nn.functional.pad, pad=(0, 0, 0, -tokens % 8))
    new_multiply = tuned_cusparselt(weight, padded(x).t())

    def new_product() -> Product:
        multiply, inputs = new_multiply(), cache(padded)
        return lambda x: multiply(inputs(x).t()).t()[:tokens]

    return new_product
