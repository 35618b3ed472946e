"""The suite's cases. A floor is the speed-up that a row must reach on an H100, and a target the aim."""

from dataclasses import replace

import torch

from zeroskip._bench.cases import Conv, LayerCase, Linear, ModelCase, Row
from zeroskip._bench.networks import bert_base, llama_blocks, torchvision_network
from zeroskip._bench.rows_activations import ACTIVATION_ROWS
from zeroskip._bench.rows_unstructured import UNSTRUCTURED_ROWS
from zeroskip._kernels.layout import Layout


def _vector(layer: Linear | Conv, pattern: str = "shuffled:64", sparsity: float = 0.75) -> LayerCase:
    return LayerCase(layer, pattern, sparsity, "vector")


def _two_four(layer: Linear | Conv, pattern: str = "2:4") -> LayerCase:
    native: Layout = "standard" if isinstance(layer, Linear) else "channels_last"
    return LayerCase(layer, pattern, None, "two_four", (native, "feature_major"))


def _clasp(layer: Linear, length: int) -> LayerCase:
    return LayerCase(layer, f"vector:{length}", 0.9, "clasp")


def _standard(case: LayerCase) -> LayerCase:
    return replace(case, layouts=("standard",))


def _decode(tokens: int) -> Linear:
    return Linear(14336, 4096, tokens)


_CUBE = Linear(4096, 4096, 4096)
_WIDE_CONV = Conv(16, 512, 2048, (14, 14))
_RESNET, _VGG = torchvision_network("resnet50"), torchvision_network("vgg19")
_DENSENET, _REGNET = torchvision_network("densenet121"), torchvision_network("regnet_x_16gf")
_PREFILL = ModelCase(llama_blocks(2048), "shuffled:128", 0.75, batch=1, compile_sparse=True)
_DECODE = replace(_PREFILL, network=llama_blocks(1))

# Neighbours that have the same mask make it once.
ROWS = [
    Row("vector/linear", _vector(_CUBE), 2.05, 2.6),
    Row("vector/linear-standard", _standard(_vector(_CUBE)), 1.4, 2.0),
    Row("vector/linear-bf16", replace(_vector(_CUBE), dtype=torch.bfloat16), 1.9, 2.6),
    Row("vector/linear-4095", _vector(Linear(4096, 4096, 4095)), 1.5, 2.6),
    Row("vector/linear-uneven", replace(_vector(_CUBE), uneven=True), 1.7, 2.6),
    Row("vector/linear-90", _vector(_CUBE, sparsity=0.9), 3.6, 5.5),
    Row("vector/linear-v128", _vector(_CUBE, "shuffled:128"), 2.7, 3.3),
    Row("vector/linear-3072x768", _vector(Linear(3072, 768, 4096)), 1.6, 2.2),
    Row("vector/decode-1", _standard(_vector(_decode(1))), 2.3, 3.3),
    Row("vector/decode-16", _standard(_vector(_decode(16))), 2.0, 3.3),
    Row("vector/conv", _vector(_WIDE_CONV), 1.75, 2.4),
    Row("vector/conv-90", _vector(_WIDE_CONV, sparsity=0.9), 3.7, 5.0),
    Row("vector/conv-stride-2", _vector(Conv(32, 256, 512, (28, 28), stride=2)), 1.4, 2.0),
    Row("vector/conv-batch-3", _vector(Conv(3, 256, 512, (28, 28))), 1.0, 2.0),
    Row("vector/conv-1x1", _vector(Conv(32, 256, 512, (28, 28), (1, 1))), 1.1, 2.0),
    Row("vector/linear-v32", _vector(_CUBE, "vector:32"), 1.5, 2.2),
    Row("vector/linear-v16", _vector(_CUBE, "vector:16", 0.9), 1.75, 3.0),
    Row("two_four/linear", _two_four(_CUBE), 1.3, 1.7),
    Row("two_four/decode-1", _standard(_two_four(_decode(1))), 1.5, 1.75),
    Row("two_four/decode-16", _two_four(_decode(16)), 1.5, 1.75),
    Row("two_four/decode-64", _two_four(_decode(64)), 1.15, 1.6),
    Row("two_four/decode-256", _two_four(_decode(256)), 1.15, 1.6),
    Row("two_four/conv-256", _two_four(Conv(32, 256, 256, (56, 56))), 1.2, 1.6),
    Row("two_four/conv-512", _two_four(Conv(32, 512, 512, (28, 28))), 1.2, 1.6),
    Row("two_four/linear-v256", _two_four(_CUBE, "256:2:8"), 2.0, 2.8),
    Row("two_four/linear-v128", _two_four(_CUBE, "128:2:8"), 1.6, 2.8),
    Row("clasp/linear-v8", _clasp(_CUBE, 8), 0.8, 1.5),
    Row("clasp/linear-v4", _clasp(_CUBE, 4), 0.42, 1.0),
    Row("clasp/linear-small", _clasp(Linear(2048, 512, 256), 8), 0.9, 1.5),
    Row("model/resnet50", ModelCase(_RESNET, "shuffled:64", 0.75), 1.6, 2.2),
    Row("model/resnet50-batch-1", ModelCase(_RESNET, "shuffled:64", 0.75, batch=1), 1.4, 2.2),
    Row("model/resnet50-2:4", ModelCase(_RESNET, "2:4"), 1.05, 1.5),
    Row("model/vgg19", ModelCase(_VGG, "shuffled:64", 0.75), 1.5, 2.2),
    Row("model/vgg19-2:4", ModelCase(_VGG, "2:4"), 1.12, 1.5),
    Row("model/densenet121", ModelCase(_DENSENET, "shuffled:32", 0.75), 1.05, 1.5),
    Row("model/regnet", ModelCase(_REGNET, "shuffled:32", 0.75), 1.05, 1.5),
    Row("model/bert", ModelCase(bert_base(128), "shuffled:64", 0.75, compile_sparse=True), 1.2, 1.7),
    Row("model/llama-prefill", _PREFILL, 1.7, 2.5),
    Row("model/llama-decode", _DECODE, 1.8, 2.8),
    Row("model/llama-decode-2:4", replace(_DECODE, pattern="2:4", sparsity=None), 1.3, 1.6),
    Row("rivals/2:4", replace(_two_four(_CUBE), rivals=True)),
    Row("rivals/2:4-decode-16", replace(_two_four(_decode(16)), rivals=True)),
    Row("rivals/block", replace(_vector(_CUBE, "block:64"), rivals=True)),
    *UNSTRUCTURED_ROWS,
    *ACTIVATION_ROWS,
]
