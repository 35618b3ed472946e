"""The public verbs that work on a whole model."""

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, cast, overload

import torch
from torch import nn

from zeroskip import _pruning
from zeroskip._errors import ZeroskipError
from zeroskip._graph import acceleration, explanation, inspection, sharding
from zeroskip._graph.estimates import timings_for_pruning
from zeroskip._graph.record import is_accelerated, make_plain, plain_twin, record_of
from zeroskip._io.libraries import usual_preprocessing
from zeroskip._io.loading import Placement, load_model
from zeroskip._io.paths import as_path
from zeroskip._io.preprocessing import kept_by, restore
from zeroskip._io.request import Request
from zeroskip._io.saving import save_model
from zeroskip._llm.folder_loading import note_folder
from zeroskip._llm.folder_saving import save_folder
from zeroskip._llm.generation import speed_up_generate
from zeroskip._model.batches import Forward
from zeroskip._model.copies import Model, copy_model
from zeroskip._model.layers import check_model
from zeroskip._model.rounding import checked_precision
from zeroskip._pruning.masks import SEARCH_SECONDS
from zeroskip._pruning.quantize_report import QuantizeReport
from zeroskip._pruning.summary import PruneReport
from zeroskip._pruning.targets import Names, Sparsity, unwrap


def inspect(
    model: nn.Module,
    example: Any = None,
    *,
    patterns: Iterable[str | tuple[str, float]] = inspection.DEFAULT_PATTERNS,
) -> inspection.Inspection:
    """Each layer's sparsity and structure, where the time goes, and what each of `patterns` would gain.

    Nothing is pruned. Times are measured on the model's device, in its dtype, at the example's sizes. With
    no example nothing is timed.
    """
    return inspection.inspect(unwrap(model), example, patterns)


def prune(
    model: nn.Module,
    pattern: str,
    sparsity: Sparsity = None,
    *,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    exclude: Names = (),
    include: Names = (),
    budget: bool = False,
    speedup: float | None = None,
    candidates: Sequence[str] | None = None,
    forward: Forward | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    permute: bool = False,
    augment: bool = True,
    refine: bool = True,
    time_limit: float = SEARCH_SECONDS,
) -> PruneReport:
    """Prunes the model's layers in place, and leaves plain weights that hold zeros.

    If it fails, the model is as it was.

    Args:
        model: any module. The first and last layers, tied weights, depthwise convs and LoRA matrices
            stay dense.
        pattern: "unstructured", "2:4", "vector:V", "shuffled:V", "block:V", "V:2:M" or "auto".
        sparsity: the share of zeros in each layer, or a dict of shares by layer name.
        calibration: batches of typical inputs. One sample in eight is kept out of the fit, for the report.
        method: "second-order" (the default with calibration data), "activation" or "magnitude".
        exclude: names of layers, or of modules around them, that stay untouched. Wildcards work.
        include: names of layers to prune although they would stay dense by default.
        budget: takes `sparsity` as a share of all the pruned layers' multiplies, and shares it out by each
            layer's sensitivity.
        speedup: what "auto" aims for over the fused dense model, on the median batch of `calibration`.
        candidates: the patterns that "auto" may choose from. Fewer are timed sooner.
        forward: `lambda model, batch: output`, for batches that the model does not take as they are.
        device: where to compute. Weights are fetched one layer at a time, and the model stays where it is.
            "auto" times the whole model there.
        dtype: the dtype in which "auto" times the model, if it will run in another than it has now.
        permute: lets "second-order" reorder hidden channels so that 2:4 keeps more. The model's output
            stays, but whatever else reads those channels breaks.
        augment: lets "second-order" add mirrored and zoomed images where a conv is short of samples.
        refine: lets "second-order" go on to train each block of a transformer on the calibration data.
            It loses less, and takes two to three times as long.
        time_limit: the seconds that each layer's search for a row or channel order may take.
    """
    if is_accelerated(unwrap(model)):
        raise ZeroskipError(
            f"{type(model).__name__} is accelerated. Prune what zeroskip.to_dense gives back."
        )
    _check_dtype(dtype)
    calibrated = calibration is not None
    request = _pruning.Request(
        pattern,
        sparsity,
        calibrated,
        method,
        budget,
        speedup,
        candidates,
        permute,
        augment,
        time_limit,
        refine,
    )
    measure = partial(timings_for_pruning, forward=forward, device=device, dtype=dtype)
    return _pruning.prune(model, request, measure, calibration, exclude, include, forward, device)


def quantize(
    model: nn.Module,
    precision: str,
    *,
    calibration: Iterable[Any] | None = None,
    exclude: Names = (),
    include: Names = (),
    forward: Forward | None = None,
    device: torch.device | str | None = None,
) -> QuantizeReport:
    """Rounds the model's layers to eight bits in place, after any pruning. Zeros stay zeros.

    The model then computes the rounded arithmetic in plain PyTorch, and can be trained through it.
    `accelerate` makes that fast. If it fails, the model is as it was.

    Args:
        model: any module. An image stem, the last layer, tied weights, convs with narrow groups and LoRA
            matrices stay in floating point.
        precision: "int8" or "fp8" for weights and inputs, or "int8-weights", which leaves inputs alone.
        calibration: batches of typical inputs, to choose the inputs' scales and make up for rounding errors.
            Without them weights are rounded to nearest, and each token or image is scaled as it comes.
        exclude: names of layers, or of modules around them, that stay untouched. Wildcards work.
        include: names of layers to round although they would stay in floating point by default.
        forward: `lambda model, batch: output`, for batches that the model does not take as they are.
        device: where to compute. Weights are fetched one layer at a time, and the model stays where it is.
    """
    if is_accelerated(model := unwrap(model)):
        raise ZeroskipError(
            f"{type(model).__name__} is accelerated. Quantize what zeroskip.to_dense gives back."
        )
    return _pruning.quantize(
        model, checked_precision(precision), calibration, exclude, include, forward, device
    )


def accelerate(
    model: Model,
    example: Any,
    *,
    goal: str = "speed",
    tune_for: Iterable[Any] = (),
    cuda_graph: bool | None = None,
    compile: bool = True,
    inplace: bool = False,
) -> Model:
    """A model of the same class, with the same results, that skips the zeros in its weights. For inference.

    `example` is what the model is called with: a tensor, a tuple of arguments or a mapping of keyword
    arguments. Each layer's kernels are timed at its sizes, and at those of `tune_for`, which holds token
    counts or further examples. Other sizes work too.

    `goal="speed"` keeps each layer's fastest form, dense included, and for a large layer a second one only
    where that buys real speed. `goal="memory"` keeps every sparse layer packed, even where that is slower.
    `cuda_graph=True` replays the model as CUDA graphs, and by default it does so where that measures
    faster. Unless it is False, a decoder of transformers also gets a faster `generate`.
    `compile=False` skips Inductor, which otherwise compiles the ops between the layers where that
    pays. `model` is untouched unless `inplace=True`, and also if that fails.
    """
    if goal not in ("speed", "memory"):
        raise ZeroskipError(f"unknown goal {goal!r}. Use 'speed' or 'memory'.")
    request = Request(goal, None if cuda_graph is None else bool(cuda_graph), bool(compile))
    fast = acceleration.accelerate(cast(Model, unwrap(model)), example, tune_for, request, inplace)
    speed_up_generate(fast, request)
    if inplace or torch.cuda.is_initialized():
        gc.collect()  # Traced graphs are cycles, and would keep the dense weights alive.
    return fast


def explain(model: nn.Module) -> explanation.Explanation:
    """For each layer of an accelerated model: its pattern, kernel, time against dense, size and why."""
    return explanation.explain(unwrap(model))


def to_dense(model: Model) -> Model:
    """A plain copy of an accelerated model, whose ordinary weights hold the zeros. It can be trained."""
    check_model(model)
    with torch.inference_mode(False):
        return copy_model(plain_twin(model))


def save(model: nn.Module, path: str | os.PathLike[str], *, preprocessing: Any = None) -> None:
    """Writes a pruned, quantized or accelerated model as one safetensors file, with its layers packed.

    The file of a timm, torchvision or transformers model records its architecture, if that can be rebuilt
    exactly, and the preprocessing that its library gives. `preprocessing` takes the place of that: a
    tokenizer, an image processor, torchvision's `weights.transforms()`, or a dict with `input_size`, `mean`
    and `std`, and optionally `crop_pct`, `crop_mode` and `interpolation`.
    """
    record = record_of(model := unwrap(model))
    save_model(model, as_path(path), record.request.within_limits() if record else None, preprocessing)


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    preprocessing: Any = None,
    max_shard_size: int | str = "2GB",
) -> None:
    """Writes a pruned, quantized or accelerated model of transformers as a Hugging Face folder, packed.

    After `import zeroskip`, `from_pretrained` and `pipeline` open it. The folder also gets the tokenizer or
    processor from where the model was loaded, or else `preprocessing`, which may be any of transformers' or
    what `save` takes. Weights that `folder` already has are replaced, unless saving fails.
    """
    check_model(model)
    record = record_of(model := unwrap(model))
    request = record.request.within_limits() if record else None
    save_folder(model, as_path(folder), request, preprocessing, max_shard_size)


@overload
def load(
    path: str | os.PathLike[str],
    model_or_factory: Model | Callable[[], Model],
    *,
    device: Placement = None,
    dtype: torch.dtype | None = None,
    with_preprocessing: Literal[False] = False,
) -> Model: ...


@overload
def load(
    path: str | os.PathLike[str],
    model_or_factory: nn.Module | Callable[[], nn.Module] | None = None,
    *,
    device: Placement = None,
    dtype: torch.dtype | None = None,
    with_preprocessing: bool = False,
) -> Any: ...


def load(
    path: str | os.PathLike[str],
    model_or_factory: Any = None,
    *,
    device: Placement = None,
    dtype: torch.dtype | None = None,
    with_preprocessing: bool = False,
) -> Any:
    """Loads what `save` wrote into a model, in place, or into the one that a factory builds.

    With neither, it builds the timm, torchvision or transformers model that the file records, in eval mode.
    `with_preprocessing=True` returns a pair: the model, and the file's tokenizer, its dict of settings for
    images, or None.

    A model keeps its Parameters, so an optimizer made before still trains them. A factory's parameters are
    not allocated, unless it needs their values or their device: it is then called a second time. A model
    that was saved accelerated comes back accelerated, tuned for its device, and any other comes back
    plain. Either is quantized as it was. `device` may also map the names of modules to devices. `dtype`
    defaults to the file's.

    `path` may also be a folder that `save_pretrained` wrote, or a compressed-tensors checkpoint. The layers
    of that keep their eight bits, and `dtype` defaults to the model's.
    """
    _check_dtype(dtype)
    given = unwrap(model_or_factory) if isinstance(model_or_factory, nn.Module) else model_or_factory
    model, request = load_model(as_path(path), given, device, dtype, make_plain)
    is_folder = note_folder(model, as_path(path))
    prepared = None
    if with_preprocessing:
        prepared = usual_preprocessing(model) if is_folder else restore(kept_by(model))
    if request is not None:
        speed_up_generate(model := acceleration.accelerate_loaded(model, request), request)
    return (model, prepared) if with_preprocessing else model


def shard(layer: nn.Module, group: Any, dim: int, *, gather: bool = True) -> nn.Module:
    """This rank's share of a Linear, packed, as a module that can take the layer's place.

    Every rank of `group`, which may be None for all, calls it with the same layer. `dim=0` splits the output
    features and gathers them again, unless `gather=False`. `dim=1` splits the input features and sums the
    results; it takes the whole input, or this rank's share as a `gather=False` layer gives it.
    """
    return sharding.shard(layer, group, dim, gather)


def _check_dtype(dtype: Any) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ZeroskipError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
