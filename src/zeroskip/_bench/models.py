"""Times a whole accelerated model against the dense one under torch.compile with freezing."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

import zeroskip as zs
from zeroskip._bench.cases import ModelCase
from zeroskip._bench.random_weights import make_sane
from zeroskip._bench.timing import cudnn_search, float32_precision, times_table
from zeroskip._bench.whole import Run, call, channels_last, compiled, graphed, race_models
from zeroskip._model.batches import example_arguments, main_output, move
from zeroskip._model.copies import copy_model
from zeroskip._report import Report
from zeroskip._runtime.timer import Call, race

_RACE_SECONDS = 0.3
_CALIBRATION_BATCHES = 2


@dataclass(repr=False)
class ModelResult(Report):
    case: str
    speedup: float
    microseconds: float
    sparse_runs: dict[str, float]
    """The accelerated model's time by how it was run. The faster counts."""
    dense_microseconds: float
    timer: str
    call_speedup: float
    call_microseconds: float
    """The user's own call of the accelerated model, by the clock and so with the host's time."""
    dense_call_microseconds: float
    """The same for the compiled dense model, which on a GPU is replayed as a CUDA graph."""
    accelerate_seconds: float
    kernels: dict[str, int]
    """How many layers each family runs."""
    error: float
    """The worst output element's distance from float32's, over the root mean square of the output."""
    pytorch_error: float
    """The same for the pruned model as PyTorch runs it."""
    quantization_error: float | None
    """The same for the model before it was quantized."""

    def parts(self) -> Iterator[RenderableType]:
        times = {**self.sparse_runs, "dense, torch.compile with freezing": self.dense_microseconds}
        yield self.case
        yield times_table(["Model"], times.items(), self.dense_microseconds)
        yield f"Timed by {self.timer}. Images enter the dense model channels-last, and ours as NCHW."
        yield (
            f"Called from Python, with the host's time: {self.call_microseconds:,.1f} us against "
            f"{self.dense_call_microseconds:,.1f}, or {self.call_speedup:.2f}x. `accelerate` took "
            f"{self.accelerate_seconds:.1f} s."
        )
        yield f"Layers by kernel: {', '.join(f'{name} {count}' for name, count in self.kernels.items())}."
        yield (
            f"Checked against the pruned model in float32: the worst element is off by {self.error:.2g} of "
            f"the output's size (PyTorch's own: {self.pytorch_error:.2g})."
        )
        if self.quantization_error is not None:
            yield f"Quantizing moved it by {self.quantization_error:.2g}. Roundings that flip can do as much."
        yield "This measures speed alone. `zeroskip optimize` also measures what pruning costs in accuracy."


@dataclass
class PreparedModel:
    """Both sides of a case, compiled and checked, so that only timing is left."""

    case: ModelCase
    device: torch.device
    sparse_runs: dict[str, Run]
    dense_run: Run
    dense_call: Call
    accelerate_seconds: float
    error: float
    pytorch_error: float
    quantization_error: float | None


def measure_model(case: ModelCase, device: torch.device | str = "cuda") -> ModelResult:
    """`prepare_model`, then `time_model`. It discards whatever the process has compiled before."""
    torch.compiler.reset()
    return time_model(prepare_model(case, device))


def prepare_model(case: ModelCase, device: torch.device | str = "cuda") -> PreparedModel:
    """Compiles the dense model, and prunes by magnitude and accelerates another. A wrong result raises."""
    device = torch.empty(0, device=device).device
    with _settings():
        pruned = _built(case, device)
        example, unseen = (move(case.network.example(case.batch), device, case.dtype) for _ in range(2))
        # First, since PyTorch keeps the first algorithm that cuDNN gives it for a shape, timed or not.
        dense, converted = channels_last(_built(replace(case, pattern=None), device), example)
        dense_run = compiled(dense, converted), converted
        with cudnn_search(False):
            wanted, noise = _in_float32(pruned, unseen, device), None
            if case.precision is not None:
                batches = [
                    move(case.network.example(case.batch), device, case.dtype)
                    for _ in range(_CALIBRATION_BATCHES)
                ]
                zs.quantize(pruned, case.precision, calibration=batches, forward=call)
                unrounded, wanted = wanted, _in_float32(pruned, unseen, device)
                noise = _error(unrounded, wanted)
            pytorch_error = _error(call(pruned, unseen), wanted)
        start = time.perf_counter()
        # Chooses kernels as for a graph. Inside the timer's own capture it launches them one by one.
        fast = zs.accelerate(pruned, example, cuda_graph=True if device.type == "cuda" else None)
        seconds = time.perf_counter() - start
        runs = {"accelerated": (fast, example)}
        if case.compile_sparse:
            runs["accelerated, torch.compile"] = compiled(fast, example), example
        error = max(
            _checked_error(call(model, unseen), wanted, pytorch_error, noise) for model, _ in runs.values()
        )
        dense_call = graphed(*dense_run, device)
    return PreparedModel(case, device, runs, dense_run, dense_call, seconds, error, pytorch_error, noise)


def time_model(prepared: PreparedModel) -> ModelResult:
    device, (fast, example) = prepared.device, prepared.sparse_runs["accelerated"]
    args, kwargs = example_arguments(example)
    with _settings():
        runs = [prepared.dense_run, *prepared.sparse_runs.values()]
        dense, *sparse = race_models(runs, device, device_time=True)
        ours, theirs = race([partial(fast, *args, **kwargs), prepared.dense_call], device, _RACE_SECONDS)
    return ModelResult(
        case=str(prepared.case),
        speedup=dense / min(sparse),
        microseconds=min(sparse),
        sparse_runs=dict(zip(prepared.sparse_runs, sparse, strict=True)),
        dense_microseconds=dense,
        timer="CUDA-graph replay" if device.type == "cuda" else "the clock",
        call_speedup=theirs / ours,
        call_microseconds=ours,
        dense_call_microseconds=theirs,
        accelerate_seconds=prepared.accelerate_seconds,
        kernels=dict(Counter(str(layer.kernel) for layer in zs.explain(fast).layers)),
        error=prepared.error,
        pytorch_error=prepared.pytorch_error,
        quantization_error=prepared.quantization_error,
    )


@contextmanager
def _settings() -> Iterator[None]:
    with torch.no_grad(), float32_precision(tf32=False), cudnn_search(True):
        yield


def _built(case: ModelCase, device: torch.device) -> nn.Module:
    network = case.network
    torch.manual_seed(0)
    with device if network.is_random else nullcontext():
        model = network.build().to(device, torch.float32).eval()
    if case.pattern is not None:
        zs.prune(model, case.pattern, case.sparsity)
    if network.is_random:
        make_sane(model, lambda batch: move(network.example(batch), device, torch.float32))
    return model.to(case.dtype)


def _in_float32(model: nn.Module, example: Any, device: torch.device) -> Tensor:
    return main_output(call(copy_model(model).float(), move(example, device, torch.float32)))


def _error(output: Any, wanted: Tensor) -> float:
    worst = (main_output(output).float() - wanted).abs().max() / wanted.square().mean().sqrt()
    return float(worst.nan_to_num(math.inf, math.inf))


def _checked_error(output: Any, wanted: Tensor, pytorch_error: float, noise: float | None = None) -> float:
    dtype = main_output(output).dtype
    if not math.isfinite(pytorch_error):
        raise zs.ZeroskipError(
            f"the pruned model's output is zero or not finite in {dtype}, so nothing can be checked. Try "
            "bfloat16 or float32."
        )
    error = _error(output, wanted)
    # In float32 PyTorch's own error is zero by definition, and sums in another order still differ.
    if error > max(3 * pytorch_error, 2 * (noise or 0)) + 1e-3:
        raise zs.ZeroskipError(
            f"the accelerated model gave a wrong result: an element is off by "
            f"{error:.3g} of the output's size, where PyTorch in {dtype} is off by {pytorch_error:.3g}."
        )
    return error
