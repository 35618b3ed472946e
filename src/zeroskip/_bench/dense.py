"""The dense baseline: PyTorch's own layer on unpruned random weights, in each layout that it runs well."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from zeroskip._bench.cases import Conv, Layer, Linear
from zeroskip._bench.data import random_tensor, random_weight
from zeroskip._bench.timing import cold_microseconds, copies_for, cudnn_search, float32_precision
from zeroskip._kernels.layout import Layout


@cache
def dense_microseconds(
    layer: Layer, dtype: torch.dtype, tf32: bool, device: torch.device
) -> dict[str, float]:
    """The time in each layout. Nothing is converted: the output has the input's layout."""
    time = partial(_time, layer, dtype, device)
    with float32_precision(tf32=tf32), cudnn_search(True):
        times = {"standard": time("standard", layer.dense)}
        if isinstance(layer, Linear):
            return {**times, "feature_major": time("feature_major", _feature_major_product)}
        times["channels_last"] = time("channels_last", layer.dense)
    if product := _as_product(layer):
        times["as a matrix product"] = min(dense_microseconds(product, dtype, tf32, device).values())
    return times


def _time(
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    layout: Layout,
    function: Callable[[Tensor, Tensor], Tensor],
) -> float:
    elements = sum(map(math.prod, (layer.weight_shape, layer.input_shape, layer.output_shape)))
    order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    calls = [
        partial(
            function,
            random_tensor(layer.input_shape, layout, dtype, device),
            random_weight(layer.weight_shape, dtype, device).to(memory_format=order),
        )
        for _ in range(copies_for(elements * dtype.itemsize, device))
    ]
    return cold_microseconds(calls, device)


def _feature_major_product(x: Tensor, weight: Tensor) -> Tensor:
    return weight @ x.t()


def _as_product(conv: Conv) -> Linear | None:
    if conv.filter != (1, 1) or conv.stride != 1:
        return None
    return Linear(conv.filters, conv.channels, conv.batch * math.prod(conv.image))
