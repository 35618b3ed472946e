"""The suite's rows for unstructured weights. Those of real masks need the folder that holds them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from zeroskip._bench.cases import Conv, LayerCase, Linear, ModelCase, Row
from zeroskip._bench.networks import torchvision_network

_CUBE = Linear(4096, 4096, 4096)
_RESNET_STAGES = {2: (128, 28), 3: (256, 14), 4: (512, 7)}


def _decode(tokens: int, sparsity: float) -> LayerCase:
    return LayerCase(Linear(14336, 4096, tokens), "unstructured", sparsity, "csr", ("standard",))


def _whole(name: str) -> ModelCase:
    return ModelCase(torchvision_network(name), "unstructured", 0.9, batch=1, dtype=torch.float32)


UNSTRUCTURED_ROWS = [
    Row("csr/decode-50", _decode(1, 0.5), 1.2, 1.6),
    Row("csr/decode-70", _decode(1, 0.7), 1.7, 2.5),
    Row("csr/decode-70-16-tokens", _decode(16, 0.7), 1.1, 2.0),
    Row("csr/decode-90", _decode(1, 0.9), 2.8, 5.0),
    Row(
        "csr/linear", LayerCase(_CUBE, "unstructured", 0.9, "csr", rivals=True), 3.3, 6.0, over="cuSPARSE CSR"
    ),
    Row("split/linear", LayerCase(_CUBE, "unstructured", 0.9, "split", _CUBE.layouts), 1.05, 1.4),
    Row("model/resnet50-unstructured", _whole("resnet50"), 2.0, 4.0),
    Row("model/vgg19-unstructured", _whole("vgg19"), 2.0, 4.0),
]


def tetris_rows(folder: Path) -> Iterator[Row]:
    """ResNet-50's 3 x 3 layers, for the masks of the Deep Learning Matrix Collection that `folder` has."""
    for percent in (90, 80, 98):
        for stage, (channels, side) in _RESNET_STAGES.items():
            pattern = f"{percent / 100}/bottleneck_2_block_group{stage}_1_1.smtx"
            if (matrix := min(folder.rglob(pattern), default=None)) is None:
                continue
            for batch in (1, 32):
                layer = Conv(batch, channels, channels, (side, side))
                exact = LayerCase(layer, "unstructured", None, "tetris", dtype=torch.float32, matrix=matrix)
                cases = {
                    "fp32": exact,
                    "tf32": replace(exact, tf32=True),
                    "fp16": replace(exact, dtype=torch.float16),
                }
                for precision, case in cases.items():
                    goals = _goals(precision, batch, stage) if percent == 90 else (None, None)
                    yield Row(f"tetris/{percent}-group{stage}-batch-{batch}-{precision}", case, *goals)


def _goals(precision: str, batch: int, stage: int) -> tuple[float | None, float | None]:
    if precision == "fp32":
        return (3.0, None) if batch == 1 else (1.8, 3.5)
    if batch > 1:
        return None, None
    return (1.1, 2.0) if (precision, stage) == ("fp16", 4) else (None, 1.0)
