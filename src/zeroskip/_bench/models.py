"""Times a whole accelerated model against the dense one under torch.compile with freezing."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

import zeroskip as zs
from zeroskip._bench.cases import ModelCase
from zeroskip._bench.random_weights import make_sane
from zeroskip._bench.timing import cudnn_search, float32_precision
from zeroskip._bench.whole import call, channels_last, compiled, replay_microseconds
from zeroskip._model.batches import main_output, move
from zeroskip._model.layers import copy_model
from zeroskip._report import Report, table

_peer_times: dict[object, float] = {}


@dataclass(repr=False)
class ModelResult(Report):
    case: str
    speedup: float
    microseconds: float
    sparse_runs: dict[str, float]
    """The accelerated model's time by how it was run. The faster counts."""
    dense_microseconds: float
    timer: str
    kernels: dict[str, int]
    """How many layers each family runs."""
    error: float
    """The worst output element's distance from float32's, over the root mean square of the output."""
    pytorch_error: float
    """The same for the pruned model as PyTorch runs it."""

    def parts(self) -> Iterator[RenderableType]:
        times = {**self.sparse_runs, "dense, torch.compile with freezing": self.dense_microseconds}
        yield self.case
        yield table(
            ("Model", "Time, us", "Speed-up"),
            [
                (name, f"{time:,.1f}", f"{self.dense_microseconds / time:.2f}x")
                for name, time in times.items()
            ],
            right=("Time, us", "Speed-up"),
        )
        yield f"Timed by {self.timer}. Images enter the dense model channels-last, and ours as NCHW."
        yield f"Layers by kernel: {', '.join(f'{name} {count}' for name, count in self.kernels.items())}."
        yield (
            f"Checked against the pruned model in float32: the worst element is off by {self.error:.2g} of "
            f"the output's size (PyTorch's own: {self.pytorch_error:.2g})."
        )
        yield "This measures speed alone. `zeroskip optimize` also measures what pruning costs in accuracy."


@torch.no_grad()
def measure_model(case: ModelCase, device: torch.device | str = "cuda") -> ModelResult:
    """Prunes by magnitude, accelerates, checks the result, and times both sides. A wrong result raises."""
    device = torch.empty(0, device=device).device
    with _settings():
        pruned = _prepared(case, device)
        example, unseen = (_example(case, case.batch, device, case.dtype) for _ in range(2))
        with cudnn_search(False):
            wanted = main_output(call(copy_model(pruned).float(), move(unseen, device, torch.float32)))
            pytorch_error = _error(call(pruned, unseen), wanted)
        # Chooses kernels as for a graph. Inside the timer's own capture it launches them one by one.
        fast = zs.accelerate(pruned, example, cuda_graph=device.type == "cuda")
        error = _checked_error(call(fast, unseen), wanted, pytorch_error)
        runs = {"accelerated": replay_microseconds(fast, example, device)}
        if case.compile_sparse:
            with compiled(fast, example) as model:
                error = max(error, _checked_error(call(model, unseen), wanted, pytorch_error))
                runs["accelerated, torch.compile"] = replay_microseconds(model, example, device)
    dense = peer_microseconds(case, device)
    return ModelResult(
        case=str(case),
        speedup=dense / min(runs.values()),
        microseconds=min(runs.values()),
        sparse_runs=runs,
        dense_microseconds=dense,
        timer="CUDA-graph replay" if device.type == "cuda" else "the clock",
        kernels=dict(Counter(str(layer.kernel) for layer in zs.explain(fast).layers)),
        error=error,
        pytorch_error=pytorch_error,
    )


def peer_microseconds(case: ModelCase, device: torch.device | str = "cuda") -> float:
    """The dense model's time. What it compiles stays in PyTorch's disk cache for other processes."""
    device = torch.empty(0, device=device).device
    key = (case.network, case.batch, case.dtype, device)
    if key not in _peer_times:
        with _settings():
            dense = _prepared(replace(case, pattern=None), device)
            dense, example = channels_last(dense, _example(case, case.batch, device, case.dtype))
            with compiled(dense, example) as model:
                _peer_times[key] = replay_microseconds(model, example, device)
    return _peer_times[key]


@contextmanager
def _settings() -> Iterator[None]:
    with float32_precision(tf32=False), cudnn_search(True):
        yield


def _prepared(case: ModelCase, device: torch.device) -> nn.Module:
    network = case.network
    torch.manual_seed(0)
    with device if network.is_random else nullcontext():
        model = network.build().to(device, torch.float32).eval()
    if case.pattern is not None:
        zs.prune(model, case.pattern, case.sparsity, include="*" if network.prune_ends else ())
    if network.is_random:
        make_sane(model, lambda batch: _example(case, batch, device, torch.float32))
    return model.to(case.dtype)


def _example(case: ModelCase, batch: int, device: torch.device, dtype: torch.dtype) -> Any:
    return move(case.network.example(batch), device, dtype)


def _error(output: Any, wanted: Tensor) -> float:
    worst = (main_output(output).float() - wanted).abs().max() / wanted.square().mean().sqrt()
    return float(worst.nan_to_num(math.inf, math.inf))


def _checked_error(output: Any, wanted: Tensor, pytorch_error: float) -> float:
    dtype = main_output(output).dtype
    if not math.isfinite(pytorch_error):
        raise zs.ZeroskipError(
            f"the pruned model's output is zero or not finite in {dtype}, so nothing can be checked. Try "
            "bfloat16 or float32."
        )
    error = _error(output, wanted)
    # In float32 PyTorch's own error is zero by definition, and sums in another order still differ.
    if error > 3 * pytorch_error + 1e-3:
        raise zs.ZeroskipError(
            f"the accelerated model gave a wrong result: an element is off by "
            f"{error:.3g} of the output's size, where PyTorch in {dtype} is off by {pytorch_error:.3g}."
        )
    return error
