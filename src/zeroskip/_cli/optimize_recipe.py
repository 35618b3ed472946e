"""Prunes, quantizes and accelerates a model as the flags say."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

import zeroskip as zs
from zeroskip._bench.timing import cudnn_search
from zeroskip._cli.data import open_data
from zeroskip._cli.optimize_flags import RecipeFlags
from zeroskip._cli.optimize_job import Job, Made
from zeroskip._cli.output import say, stage
from zeroskip._cli.sources import Source, cast_model
from zeroskip._io.request import dtype_name
from zeroskip._io.saved_rounding import NO_ROUNDING
from zeroskip._model.batches import move
from zeroskip._model.copies import copy_model
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import is_quantized

# Trained weights hold a few zeros of their own, more so in half precision.
_LEAST_SPARSITY = 0.1
_SAMPLES, _MOST_JUDGED = 256, 2000


def follow_recipe(job: Job, flags: RecipeFlags) -> Made:
    model, dtype, precision = job.source.model, job.workload.precision, flags.precision
    came_quantized = is_quantized(model)
    if not flags.changes_weights and not came_quantized:
        _check_has_zeros(model, job.name)
    NO_ROUNDING.apply(dense := cast_model(copy_model(model), dtype))
    data = _read_data(job, reference := job.source._replace(model=dense), flags)
    if came_quantized and flags.changes_weights:
        say(f"The weights are quantized. They now run in {precision or dtype_name(dtype)}.")
        NO_ROUNDING.apply(model)
    reference.check(example := move(data.example, job.workload.place, dtype))
    pruning = quantization = None
    if flags.pattern is not None:
        with stage("Pruning"):
            pruning = zs.prune(
                model,
                flags.pattern,
                flags.sparsity,
                calibration=data.calibration,
                method=flags.method,
                exclude=job.exclude,
                budget=flags.budget,
                speedup=flags.speedup,
                dtype=dtype,
            )
    if precision is not None:
        with stage("Quantizing"):
            quantization = zs.quantize(
                model, precision.value, calibration=data.calibration, exclude=job.exclude
            )
    with stage("Choosing kernels"), cudnn_search(True):  # The dense model in the race gets these too.
        model = cast_model(model, dtype)
        fast = zs.accelerate(model, example, goal=job.goal, cuda_graph=job.cuda_graph, inplace=True)
    return Made(dense, fast, example, pruning, quantization, data.held_out, data.noun)


class _Data(NamedTuple):
    example: Any
    calibration: list[Any] | None = None
    held_out: Any = None
    noun: str = ""


def _read_data(job: Job, source: Source, flags: RecipeFlags) -> _Data:
    count, batch = flags.samples or _SAMPLES, job.workload.batch
    if job.data is not None:
        data = open_data(source, job.data, job.labelling.reading())
        fitted = _fitted(job.data, data.count, data.noun, count)
        calibration = list(replace(data, labels=None).batches(batch, stop=fitted))
        judged = data.batches(batch, fitted, fitted + _MOST_JUDGED)
        return _Data(data.example(batch), calibration, judged, data.noun)
    if flags.calibration is None:
        return _Data(source.inputs.random(batch))
    samples = source.inputs.read(flags.calibration, count + max(1, count // 2))
    for note in samples.notes:
        say(note)
    fitted = _fitted(flags.calibration, len(samples), samples.noun, count)
    held_out = samples.batches(fitted, len(samples), batch)
    return _Data(samples.example(batch), samples.batches(0, fitted, batch), held_out, samples.noun)


def _fitted(path: Path, total: int, noun: str, most: int) -> int:
    """How many samples calibrate. At least a third are left to judge."""
    if total < 2:
        raise zs.ZeroskipError(
            f"{path} gives {total} {noun}. At least two are needed, and a few hundred are best."
        )
    return min(most, total - max(1, total // 3))


def _check_has_zeros(model: nn.Module, name: str) -> None:
    weights = (layer.weight for layer in find_layers(model))
    if all(weight.count_nonzero() > (1 - _LEAST_SPARSITY) * weight.numel() for weight in weights):
        raise zs.ZeroskipError(
            f"{name} is not pruned. Give --data to search for a recipe. Or give a --pattern, such as 2:4, a "
            "--precision, or pruned --weights."
        )
