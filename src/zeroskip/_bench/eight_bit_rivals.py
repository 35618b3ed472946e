"""The libraries' own eight-bit products, which a user would pick instead. None is charged for rounding."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from zeroskip._bench.cases import LayerCase, Linear
from zeroskip._bench.data import random_values, random_weight
from zeroskip._bench.reference import Reference
from zeroskip._bench.timing import cold_microseconds, copies_for
from zeroskip._kernels.layout import round_up
from zeroskip._model.rounding import FP8, LARGEST, in_eight_bits
from zeroskip._runtime.products import integer_product, scaled_product
from zeroskip._runtime.rivals import cusparselt_algorithms

Product = Callable[[Tensor, Tensor], Tensor]
"""Takes [tokens, in] and the weight in the library's form, and gives [tokens, out]."""
Rival = Callable[[Tensor, torch.dtype], tuple[Tensor, list[Product]]]
"""Gets the weight and the output's dtype. Gives the weight in its own form, and the algorithms to try."""

_SLACK = 8


def eight_bit_rivals(case: LayerCase, pruned: Tensor) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each library that applies, and what checks and times it."""
    if not isinstance(case.layer, Linear) or not pruned.is_cuda:
        return
    unpruned = random_weight(case.layer.weight_shape, case.dtype, pruned.device)
    yield "cuBLAS fp8", partial(_time, case, unpruned, _cublas_fp8, FP8, 1)
    yield "cuBLAS int8", partial(_time, case, unpruned, _cublas_int8, torch.int8, 32)
    if case.pattern == "2:4":
        yield "cuSPARSELt fp8", partial(_time, case, pruned, cusparselt_algorithms, FP8, 16)
        yield "cuSPARSELt int8", partial(_time, case, pruned, cusparselt_algorithms, torch.int8, 16)


def _time(case: LayerCase, weight: Tensor, rival: Rival, dtype: torch.dtype, token_multiple: int) -> float:
    (tokens, features), device = case.layer.input_shape, weight.device
    shape = round_up(tokens, token_multiple), features
    values = in_eight_bits(weight.float() * (LARGEST[torch.int8] / weight.abs().max().float()), dtype)
    own, products = rival(values, case.dtype)
    # They apply no scales, so only a small input keeps their output in range.
    x = in_eight_bits(torch.randn(shape, device=device), dtype)
    copies = copies_for(
        own.nbytes + x.nbytes + math.prod(case.layer.output_shape) * case.dtype.itemsize, device
    )
    data = [(random_values(shape, "standard", dtype, device), own.clone()) for _ in range(copies)]
    reference = Reference(case, x, values, _SLACK)
    times: list[float] = []
    for product in products:
        try:
            y = product(x, own)
        except RuntimeError:  # There are no more algorithms.
            if times:
                break
            raise
        reference.check(y, "it")
        times.append(cold_microseconds([partial(product, *each) for each in data], device))
    return min(times)


def _cublas_fp8(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[Product]]:
    """With one scale for each operand and the less precise sums, which is its fastest."""
    one = torch.ones((), device=weight.device)
    return weight, [lambda x, w: scaled_product(x, w.t(), one, one, out_dtype=dtype, use_fast_accum=True)]


def _cublas_int8(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[Product]]:
    """PyTorch offers only an output of int32."""
    return weight, [lambda x, w: integer_product(x, w.t())]
