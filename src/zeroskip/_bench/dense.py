"""The dense baseline: PyTorch's own layer on unpruned random weights, in each layout that it runs well."""

import math
from functools import cache, partial

import torch

from zeroskip._bench.cases import Conv, Layer, Linear
from zeroskip._bench.data import random_tensor, random_weight
from zeroskip._bench.timing import cold_microseconds, copies_for, cudnn_search, float32_precision
from zeroskip._kernels.layout import Layout
from zeroskip._runtime.timer import Call


@cache
def dense_microseconds(
    layer: Layer, dtype: torch.dtype, tf32: bool, device: torch.device
) -> dict[str, float]:
    """The time in each layout. Nothing is converted: the output has the input's layout."""
    elements = sum(map(math.prod, (layer.weight_shape, layer.input_shape, layer.output_shape)))
    copies = range(copies_for(elements * dtype.itemsize, device))

    def new_call(layout: Layout) -> Call:
        x = random_tensor(layer.input_shape, layout, dtype, device)
        order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        weight = random_weight(layer.weight_shape, dtype, device).to(memory_format=order)
        return (lambda: weight @ x.t()) if layout == "feature_major" else partial(layer.dense, x, weight)

    layouts: list[Layout] = ["standard", "feature_major" if isinstance(layer, Linear) else "channels_last"]
    with float32_precision(tf32=tf32), cudnn_search(True):
        times = {str(each): cold_microseconds([new_call(each) for _ in copies], device) for each in layouts}
    if isinstance(layer, Conv) and layer.filter == (1, 1) and layer.stride == 1:
        product = Linear(layer.filters, layer.channels, layer.batch * math.prod(layer.image))
        times["as a matrix product"] = min(dense_microseconds(product, dtype, tf32, device).values())
    return times
