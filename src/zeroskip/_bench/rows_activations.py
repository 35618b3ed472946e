"""The suite's rows for inputs that hold zeros."""

from dataclasses import replace

import torch

from zeroskip._bench.cases import Conv, LayerCase, Linear, Row

_CONV = Conv(1, 512, 512, (14, 14))
_ECR = LayerCase(_CONV, "dense", None, "ecr", ("standard",), torch.float32, input_zeros=0.85)
_SCNN = LayerCase(_CONV, "unstructured", 0.9, "scnn", ("standard",), torch.float32, input_zeros=0.8)


def _decode(zeros: float) -> LayerCase:
    return LayerCase(Linear(14336, 4096, 1), "dense", None, "ecr", ("standard",), input_zeros=zeros)


ACTIVATION_ROWS = [
    Row("ecr/conv", _ECR, 4.0),
    Row("ecr/conv-tf32", replace(_ECR, tf32=True), None, 1.0),
    Row("ecr/decode-50", _decode(0.5), 1.4, 1.8),
    Row("ecr/decode-90", _decode(0.9), 3.0, 5.0),
    Row("scnn/conv", _SCNN, 6.0),
    Row("scnn/conv-fp16", replace(_SCNN, dtype=torch.float16), None, 1.0),
]
