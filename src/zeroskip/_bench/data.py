"""Random weights, masks and inputs, made on the device that uses them."""

import math
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._bench.cases import LayerCase
from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight, store
from zeroskip._formats.patterns import as_matrix, from_matrix, parse_pattern
from zeroskip._io.matrix import read_matrix
from zeroskip._kernels.layout import Layout
from zeroskip._model.rounding import LARGEST, Quantization, in_eight_bits
from zeroskip._pruning import mask

INPUT_SCALE = 1 / 32
"""What a value of 1 stands for in an input of eight bits. int8 then spans four standard deviations."""


def random_tensor(shape: tuple[int, ...], layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Standard normal values with no padding. Batch or tokens are the first axis."""
    last = {"standard": None, "channels_last": 1, "feature_major": 0}[layout]
    if last is None:
        return torch.randn(shape, dtype=dtype, device=device)
    stored = (*shape[:last], *shape[last + 1 :], shape[last])
    return torch.randn(stored, dtype=dtype, device=device).movedim(-1, last)


def random_values(shape: tuple[int, ...], layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
    """In eight bits. They stand for standard normal values at `INPUT_SCALE`."""
    scaled = random_tensor(shape, layout, torch.float32, device) / INPUT_SCALE
    return in_eight_bits(scaled.clamp_(min=-LARGEST[dtype]), dtype)


def random_input(case: LayerCase, layout: Layout, device: torch.device) -> Tensor:
    shape, rounded = case.layer.input_shape, case.rounded_dtype
    if rounded is None:
        x = random_tensor(shape, layout, case.dtype, device)
        return (
            x.masked_fill_(torch.rand(shape, device=device) < case.input_zeros, 0) if case.input_zeros else x
        )
    x = random_values(shape, layout, rounded, device)
    if not case.rounds_input:
        return x
    # With the largest value in each sample, rounding gives these values back, and the check can be tight.
    x = x.to(case.dtype)
    (x[:, 0] if x.ndim == 2 else x[:, 0, 0, 0]).fill_(LARGEST[rounded])
    return x.mul_(INPUT_SCALE)


def random_weight(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Scaled so that outputs are about as large as inputs."""
    return torch.randn(shape, dtype=dtype, device=device).mul_(math.prod(shape[1:]) ** -0.5)


def sparse_weight(case: LayerCase, device: torch.device) -> tuple[Tensor, StoredWeight]:
    """A pruned weight, as a plain tensor and packed."""
    shape = case.layer.weight_shape
    plain, packed = _pruned(shape, case.pattern, case.sparsity, case.uneven, case.matrix, device)
    if case.precision is None:
        return plain.to(case.dtype), packed.to(case.dtype, copy=True)
    packed = store(plain, str(packed.pattern), Quantization.nearest(plain, case.precision))
    return packed.to_dense().to(torch.float32 if case.rounded_dtype else case.dtype), packed.to(case.dtype)


def mask_in(matrix: Path) -> Tensor:
    """The file's mask: False where it holds a zero."""
    return read_matrix(matrix) != 0


@lru_cache(maxsize=4)
def _pruned(
    shape: tuple[int, ...],
    pattern: str | None,
    sparsity: float | None,
    uneven: bool,
    matrix: Path | None,
    device: torch.device,
) -> tuple[Tensor, StoredWeight]:
    torch.manual_seed(0)
    weight = random_weight(shape, torch.float32, device)
    if pattern == "dense":
        return weight, store(weight, pattern)
    if matrix is not None:
        kept = from_matrix(mask_in(matrix), shape).to(device)
    else:
        assert pattern is not None
        kept = _uneven_mask(weight, pattern, sparsity) if uneven else mask(weight, pattern, sparsity)
    weight *= kept
    return weight, store(weight, pattern)


def _uneven_mask(weight: Tensor, pattern: str, sparsity: float | None) -> Tensor:
    """The groups keep from half to one and a half times the mean number of columns."""
    if parse_pattern(pattern).kind not in ("vector", "shuffled") or sparsity is None or sparsity <= 1 / 3:
        raise ZeroskipError("uneven groups need a vector or shuffled pattern, and a sparsity above 1/3.")
    widest = as_matrix(mask(weight, pattern, 1 - 1.5 * (1 - sparsity)))
    columns, device = widest.shape[1], weight.device
    marks = torch.randint(2**31, (columns,), device=device)
    fingerprints, group = (widest * marks).sum(1).unique(return_inverse=True)
    lengths = torch.linspace(0.5, 1.5, len(fingerprints), device=device) * (1 - sparsity) * columns
    luck = torch.rand(len(fingerprints), columns, device=device)[group] + widest
    rank = luck.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return from_matrix(widest & (rank < lengths.round()[group, None]), weight.shape)
