"""Draws layer shapes as real models have them, so that kernels are measured on shapes they have not seen."""

import random
from collections.abc import Callable
from typing import TypeVar

from zeroskip._bench.cases import Conv, Linear

_Shape = TypeVar("_Shape")

# A transformer's width, that of its MLP, and that of its keys.
_TRANSFORMERS = (
    (384, 1536, 384),  # ViT-S
    (512, 2048, 512),  # T5-small
    (768, 3072, 768),  # BERT-base
    (960, 2560, 320),  # SmolLM2-360M
    (1024, 4096, 1024),  # BERT-large
    (1152, 4304, 1152),  # SigLIP-400M
    (1280, 5120, 1280),  # Whisper-large
    (1536, 8960, 256),  # Qwen2-1.5B
    (1600, 6400, 1600),  # GPT-2 XL
    (2048, 5632, 256),  # TinyLlama
    (2304, 9216, 1024),  # Gemma-2-2B
    (2560, 10240, 2560),  # Phi-2
    (3072, 8192, 1024),  # Llama-3.2-3B
    (3584, 18944, 512),  # Qwen2-7B
    (4096, 11008, 4096),  # Llama-2-7B
    (4096, 14336, 1024),  # Llama-3-8B
    (5120, 13824, 5120),  # Llama-2-13B
)
# The size of the image in one stage of a network, and the channels that such a stage has.
_STAGES = (
    *(((side, side), (256, 512)) for side in (56, 28)),  # ResNet and VGG
    ((14, 14), (256, 512, 1024)),
    ((7, 7), (512, 1024, 2048)),
    ((14, 14), (384, 768, 1536)),  # ConvNeXt
    ((14, 14), (432, 896, 1008)),  # RegNet
    ((17, 17), (288, 384, 768)),  # Inception
    ((40, 40), (256, 320, 384, 512)),  # YOLO
    ((20, 20), (384, 512, 576, 768)),
    ((64, 64), (320, 640)),  # Stable Diffusion
    ((32, 32), (320, 640, 960)),
    ((16, 16), (640, 1280)),
    ((33, 33), (256, 512, 1024)),  # DeepLab
    ((50, 68), (256, 512)),  # Faster R-CNN
    ((25, 34), (256, 512, 1024)),
)
_TOKENS = 100, 8000
_BATCHES = 2, 64


def linear_shapes(seed: int, count: int = 40) -> list[Linear]:
    return _distinct(_linear, seed, count)


def conv_shapes(seed: int, count: int = 40) -> list[Conv]:
    return _distinct(_conv, seed, count)


def _distinct(draw: Callable[[random.Random], _Shape], seed: int, count: int) -> list[_Shape]:
    source = random.Random(seed)
    shapes: dict[_Shape, None] = {}
    while len(shapes) < count:
        shapes[draw(source)] = None
    return list(shapes)


def _linear(source: random.Random) -> Linear:
    width, hidden, keys = source.choice(_TRANSFORMERS)
    attention, mlp = [(width + 2 * keys, width), (width, width)], [(hidden, width), (width, hidden)]
    return Linear(*source.choice(attention + mlp), _no_multiple_of_8(source, *_TOKENS))


def _conv(source: random.Random) -> Conv:
    image, widths = source.choice(_STAGES)
    taps = source.choice((1, 3, 3))
    stride = source.choice((1, 1, 1, 2)) if min(image) > 7 else 1
    batch = _no_multiple_of_8(source, *_BATCHES)
    return Conv(batch, source.choice(widths), source.choice(widths), image, (taps, taps), stride)


def _no_multiple_of_8(source: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as any other."""
    while True:
        if (size := round(least * (most / least) ** source.random())) % 8:
            return size
