"""`zeroskip demo`: the whole path on a small CNN and scikit-learn's handwritten digits."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import RenderableType
from torch import Tensor, nn

import zeroskip as zs
from zeroskip._bench.environment import device_name
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import channels_last, race_models
from zeroskip._cli import options
from zeroskip._cli.output import progress_bars, show, stage
from zeroskip._extras import require
from zeroskip._graph.explanation import Explanation
from zeroskip._progress import track
from zeroskip._report import Report, format_bytes, format_microseconds, table

# Tensor cores need rows that share their columns. A CPU can skip single weights.
_MASKS = {"cuda": ("shuffled:64", 0.75), "cpu": ("unstructured", 0.9)}
# Half of 32 channels loses a point of accuracy, and twice as many gain little. A vector of 64 rows needs 64.
_WIDTHS = {"cuda": 64, "cpu": 32}
_EPOCHS = 6
_BATCH = 32
_TEST_IMAGES = 360
_LEARNING_RATE = 3e-3


@dataclass
class Measured:
    accuracy: float
    microseconds: float
    file_bytes: int


@dataclass(repr=False)
class Demo(Report):
    device: str
    pattern: str
    sparsity: float
    dense: Measured
    fused: Measured
    """The dense model through `accelerate`, which shows what is gained with no zeros."""
    pruned_accuracy: float
    finetuned_accuracy: float
    sparse: Measured
    explanation: Explanation

    def parts(self) -> Iterator[RenderableType]:
        dense, sparse = self.dense, self.sparse
        rows = [
            ("dense, in PyTorch", *self._cells(dense)),
            ("dense, accelerated: fusion alone", *self._cells(self.fused)),
            (f"pruned to {self.pattern} at {self.sparsity:.0%}", f"{self.pruned_accuracy:.1%}"),
            ("fine-tuned", f"{self.finetuned_accuracy:.1%}"),
            ("accelerated, saved and reloaded", *self._cells(sparse)),
        ]
        figures = ("Accuracy", "Time", "Speed-up", "File")
        yield replace(self.explanation, model_microseconds=None)
        yield ""
        yield table(("Model", *figures), rows, right=figures)
        yield ""
        yield f"On {_TEST_IMAGES} digits kept out of training, as one batch, on {self.device}:"
        yield (
            f"{dense.microseconds / sparse.microseconds:.2f}x the speed, "
            f"{sparse.file_bytes / dense.file_bytes:.0%} of the size, "
            f"{100 * (sparse.accuracy - dense.accuracy):+.1f} points of accuracy."
        )
        if all(layer.kernel == "dense" for layer in self.explanation.layers):
            yield "No sparse kernel beat dense on this machine, so the zeros bring no speed here."

    def _cells(self, model: Measured) -> tuple[str, ...]:
        return (
            f"{model.accuracy:.1%}",
            format_microseconds(model.microseconds),
            f"{self.dense.microseconds / model.microseconds:.2f}x",
            format_bytes(model.file_bytes),
        )


def demo(device: options.Device = None, as_json: options.Json = False) -> None:
    """Train a small CNN, then prune, fine-tune, accelerate, save and reload it. Downloads nothing."""
    place = options.choose_device(device)
    with progress_bars(), tempfile.TemporaryDirectory() as folder:
        report = _run(place, Path(folder))
    show(report, as_json)


def _build_model(width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    wide = 2 * width
    body = [*block(1, width), *block(width, width), nn.MaxPool2d(2), *block(width, wide), *block(wide, wide)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(wide, 10))


def _run(device: torch.device, folder: Path) -> Demo:
    torch.manual_seed(0)
    training, images, labels = _digits(device)
    dtype, (pattern, sparsity) = options.choose_dtype(None, device), _MASKS[device.type]
    example, build = images.to(dtype), partial(_build_model, _WIDTHS[device.type])

    def accuracy(model: nn.Module, inputs: Tensor = example) -> float:
        with torch.no_grad():
            return float((model.eval()(inputs).argmax(1) == labels).float().mean())

    def measured(model: nn.Module, microseconds: float) -> Measured:
        zs.save(model, folder / "model.safetensors")
        return Measured(accuracy(model), microseconds, (folder / "model.safetensors").stat().st_size)

    with stage("Training a dense CNN"):
        model = build().to(device)
        _train(model, training)
        dense = copy.deepcopy(model).to(dtype).eval()
    with stage(f"Pruning to {pattern} at {sparsity:.0%}"):
        zs.prune(model, pattern, sparsity)
        pruned = accuracy(model, images)
    with stage("Fine-tuning with the zeros held"):
        zs.finetune(model, training, epochs=_EPOCHS, lr=_LEARNING_RATE)
        tuned = accuracy(model, images)
    with stage("Accelerating, saving and reloading"):
        as_graph = True if device.type == "cuda" else None
        fused = zs.accelerate(dense, example, cuda_graph=as_graph)
        zs.save(zs.accelerate(model.to(dtype), example, cuda_graph=as_graph), folder / "sparse.safetensors")
        fast = zs.load(folder / "sparse.safetensors", build, device=device)
    with stage("Timing"):
        dense_time, fused_time, fast_time = _times(dense, [fused, fast], example)
    return Demo(
        device=device_name(device),
        pattern=pattern,
        sparsity=sparsity,
        dense=measured(dense, dense_time),
        fused=measured(fused, fused_time),
        pruned_accuracy=pruned,
        finetuned_accuracy=tuned,
        sparse=measured(fast, fast_time),
        explanation=zs.explain(fast),
    )


def _digits(device: torch.device) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
    """Batches to train on, and images with their labels to test on."""
    digits = require("sklearn.datasets").load_digits()
    order = torch.randperm(len(digits.target))
    images = (torch.from_numpy(digits.images).float()[order, None] / 8 - 1).to(device)
    labels = torch.from_numpy(digits.target).long()[order].to(device)
    batches = zip(images[_TEST_IMAGES:].split(_BATCH), labels[_TEST_IMAGES:].split(_BATCH), strict=True)
    return list(batches), images[:_TEST_IMAGES], labels[:_TEST_IMAGES]


def _train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    optimizer, steps = torch.optim.AdamW(model.parameters()), batches * _EPOCHS
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=len(steps))
    for images, labels in track(steps, "Steps"):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()


def _times(dense: nn.Module, others: list[nn.Module], example: Tensor) -> list[float]:
    """The dense model in its faster layout, and then the others."""
    runs = [(dense, example), channels_last(dense, example), *((model, example) for model in others)]
    with cudnn_search(True):
        standard, converted, *rest = race_models(runs, example.device, device_time=True)
    return [min(standard, converted), *rest]
