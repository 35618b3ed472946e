"""All convolutions of an unpruned network at batch 1, with their max pools, on a photograph's activations.

    python benchmarks/activations_networks.py DATA vgg19_bn resnet50 densenet121 regnet_x_16gf

DATA holds photos/calibration and photos/test. Each side runs the layers one after another in a CUDA graph.
"""

import argparse
import json
from pathlib import Path

import torch
from activations_common import (
    DEVICE,
    convolutions,
    cudnn_microseconds,
    network,
    photographs,
    total_microseconds,
)

from zeroskip._bench.timing import cudnn_search, float32_precision


def in_faster_layouts(layers):
    """Each layer in the layout in which cuDNN runs it faster."""
    layouts = {
        shape: min(
            (torch.contiguous_format, torch.channels_last),
            key=lambda layout, layer=layer: cudnn_microseconds([layer], layout=layout),
        )
        for shape, layer in {each.shape: each for each in layers}.items()
    }
    return [each.to(memory_format=layouts[each.shape]) for each in layers]


def measure(layers):
    calls = [each.sparse_call("ecr") for each in layers]
    with float32_precision(tf32=False), cudnn_search(True):
        fp32 = total_microseconds([each.dense for each in in_faster_layouts(layers)])
    times = {
        "ecr": total_microseconds(calls),
        "ecr, nothing to skip": total_microseconds(
            [each.without_zeros().sparse_call("ecr", tuned=False) for each in layers]
        ),
        "cuDNN fp32": fp32,
        "cuDNN TF32": cudnn_microseconds(layers, tf32=True),
        "cuDNN fp16": cudnn_microseconds(layers, torch.float16),
        "im2col + cuSPARSE": total_microseconds([each.cusparse_call() for each in layers]),
    }
    errors = [each.errors(call) for each, call in zip(layers, calls, strict=True)]
    products = [
        each.weight.numel() * each.x[0, 0].numel() / each.convolution.stride[0] ** 2 for each in layers
    ]
    return {
        "layers": len(layers),
        "zeros": round(
            sum(n * each.zeros for n, each in zip(products, layers, strict=True)) / sum(products), 3
        ),
        "worst error over cuDNN's": round(max(ours / theirs for ours, theirs in errors), 2),
        "microseconds": {name: round(time, 1) for name, time in times.items()},
        "ecr's speed-up": {name: round(time / times["ecr"], 2) for name, time in times.items()},
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("networks", nargs="+")
    parser.add_argument(
        "--weights", help="ResNet-50's, as a safetensors file. By default they are downloaded."
    )
    arguments = parser.parse_args()
    photograph = photographs(arguments.data / "photos/test", 1)
    for name in arguments.networks:
        layers = convolutions(network(name, arguments.data, arguments.weights), photograph)
        result = {"network": name, "device": torch.cuda.get_device_name(DEVICE), **measure(layers)}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
