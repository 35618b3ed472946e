"""`zeroskip optimize`: prune, quantize, accelerate, judge, save and time a model in one go."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from torch import nn

import zeroskip as zs
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import race_dense
from zeroskip._cli import options
from zeroskip._cli.inputs import Inputs
from zeroskip._cli.mask_plot import mask_panels
from zeroskip._cli.optimize_report import Optimization
from zeroskip._cli.output import progress_bars, say, show, stage
from zeroskip._cli.page import PAGE_SUFFIXES, write_page
from zeroskip._cli.sources import cast_model, open_model
from zeroskip._cli.targets import check_model_output, check_output, files_of
from zeroskip._io.container import noting_opened
from zeroskip._io.request import dtype_name
from zeroskip._io.saved_rounding import NO_ROUNDING
from zeroskip._model.batches import move
from zeroskip._model.copies import copy_model
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import is_quantized
from zeroskip._pruning.request import Request

# Trained weights hold a few zeros of their own, more so in half precision.
_LEAST_SPARSITY = 0.1


class EightBits(StrEnum):
    int8 = "int8"
    fp8 = "fp8"
    int8_weights = "int8-weights"


class Goal(StrEnum):
    speed = "speed"
    memory = "memory"


def optimize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    pattern: Annotated[
        str | None,
        typer.Option(help=f"auto, {options.PATTERN_HELP}", show_default="keep the zeros that the model has"),
    ] = None,
    sparsity: options.Sparsity = None,
    precision: Annotated[
        EightBits | None,
        typer.Option(help="Quantize to it, after any pruning.", show_default="keep the model's own"),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A folder of images, a text file, or a .npy file of samples.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of that text file, such as cp1251.", show_default="UTF-8 or UTF-16")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="How many to calibrate on. Half as many more judge the result.")
    ] = 256,
    budget: Annotated[
        bool, typer.Option("--budget", help="Share --sparsity out between the layers by their sensitivity.")
    ] = False,
    speedup: Annotated[float | None, typer.Option(help="What --pattern auto aims for, such as 1.3.")] = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="second-order, activation or magnitude.", show_default="the best that the data allows"
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help="A layer to leave as it is. Wildcards work.")
    ] = None,
    weights: options.Weights = None,
    *,
    workload: options.Workload,
    goal: Annotated[
        Goal, typer.Option(help="memory keeps a layer packed even where dense is faster.")
    ] = Goal.speed,
    cuda_graph: Annotated[
        bool | None, typer.Option(help="Run the model as a CUDA graph.", show_default="on a GPU")
    ] = None,
    with_compiler: Annotated[
        bool | None,
        typer.Option(
            "--compile/--no-compile",
            help="Also time the dense model under torch.compile.",
            show_default="on a GPU",
        ),
    ] = None,
    page: options.Page = None,
    as_json: options.Json = False,
) -> None:
    """Prune, quantize, accelerate and save a model, and report its speed, size and agreement."""
    if pattern is not None:
        # It raises now what `prune` would raise only after the model has loaded.
        Request(pattern, sparsity, calibration is not None, method, budget, speedup)
    elif (
        budget
        or (exclude and not precision)
        or any(value is not None for value in (sparsity, speedup, method))
    ):
        raise zs.ZeroskipError("pruning needs a --pattern, such as 2:4 or shuffled:64.")
    check_model_output(output, model, weights, calibration)
    for flag, path in (("--weights", weights), ("--calibration", calibration)):
        if path is not None and not path.exists():
            raise zs.ZeroskipError(f"{flag} names {path}, which does not exist.")
    if page is not None:
        check_output(page, PAGE_SUFFIXES, [*files_of(model, weights), calibration])
        if page.resolve() == output.resolve():
            raise zs.ZeroskipError(f"--report and --output both name {page}. Give each its own file.")
    place, dtype, batch = workload.place, workload.precision, workload.batch
    request, on_gpu = workload.request(model, weights)._replace(encoding=encoding), place.type == "cuda"
    if cuda_graph is None and on_gpu:
        cuda_graph = True

    with progress_bars():
        with stage(f"Loading {model}"):
            with noting_opened() as opened:  # A factory may load an earlier result.
                source = open_model(request)
            check_output(output, inputs=opened)
            pruned = source.model.to(place)
            came_quantized = is_quantized(pruned)
            if pattern is None and precision is None and not came_quantized:
                _check_has_zeros(pruned, model)
            data = _read_data(source.inputs, calibration, samples, batch)
            NO_ROUNDING.apply(dense := cast_model(copy_model(pruned), dtype))
            if came_quantized and (pattern or precision):
                say(f"The weights are quantized. They now run in {precision or dtype_name(dtype)}.")
                NO_ROUNDING.apply(pruned)
            example = move(data.example, place, dtype)
            source._replace(model=dense).check(example)
        pruning = None
        if pattern is not None:
            with stage("Pruning"):
                pruning = zs.prune(
                    pruned,
                    pattern,
                    sparsity,
                    calibration=data.calibration,
                    method=method,
                    exclude=exclude or (),
                    budget=budget,
                    speedup=speedup,
                    dtype=dtype,
                )
        quantization = None
        if precision is not None:
            with stage("Quantizing"):
                quantization = zs.quantize(
                    pruned, precision.value, calibration=data.calibration, exclude=exclude or ()
                )
        with stage("Choosing kernels"), cudnn_search(True):  # The dense model in the race gets these too.
            pruned = cast_model(pruned, dtype)
            fast = zs.accelerate(pruned, example, goal=goal.value, cuda_graph=cuda_graph, inplace=True)
        with stage(f"Saving {output}"):
            zs.save(fast, output)
        comparison = zs.compare(dense, fast, data.held_out) if data.held_out else None
        with stage("Timing the whole model"):
            with_compiler = on_gpu if with_compiler is None else with_compiler
            as_graphs = on_gpu and bool(cuda_graph)
            speed = race_dense(dense, fast, example, as_graphs=as_graphs, with_compiler=with_compiler)
    report = Optimization(
        model=model,
        output=str(output),
        batch=batch,
        dtype=dtype_name(dtype),
        pruning=pruning,
        quantization=quantization,
        explanation=zs.explain(fast),
        speed=speed,
        file_bytes=output.stat().st_size,
        comparison=comparison,
        judged_on=data.judged_on,
    )
    show(report, as_json)
    if page is not None:
        panels = mask_panels(fast, report.explanation.layers)
        write_page(page, report.title, report.headlines(), report.sections(), panels)


class _Data(NamedTuple):
    example: Any
    calibration: list[Any] | None = None
    held_out: list[Any] | None = None
    judged_on: str | None = None


def _read_data(inputs: Inputs, path: Path | None, count: int, batch: int) -> _Data:
    if path is None:
        return _Data(inputs.random(batch))
    samples = inputs.read(path, count + max(1, count // 2))
    for note in samples.notes:
        say(note)
    total = len(samples)
    if total < 2:
        raise zs.ZeroskipError(
            f"{path} gives {total} {samples.noun}. At least two are needed, and a few hundred are best."
        )
    held = max(1, total - count, total // 3)
    return _Data(
        samples.example(batch),
        samples.batches(0, total - held, batch),
        samples.batches(total - held, total, batch),
        f"{held} {samples.noun} kept out of the calibration",
    )


def _check_has_zeros(model: nn.Module, name: str) -> None:
    weights = (layer.weight for layer in find_layers(model))
    if all(weight.count_nonzero() > (1 - _LEAST_SPARSITY) * weight.numel() for weight in weights):
        raise zs.ZeroskipError(
            f"{name} is not pruned. Give a --pattern, such as 2:4, a --precision, or pruned --weights."
        )
