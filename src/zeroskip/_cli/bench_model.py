"""`zeroskip bench model`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from zeroskip._bench import ModelCase, measure_model
from zeroskip._bench.networks import Network
from zeroskip._cli import options
from zeroskip._cli.output import progress_bars, show
from zeroskip._cli.sources import ModelRequest, open_model
from zeroskip._model.layers import copy_model


def model(
    model: options.Model,
    pattern: Annotated[
        str | None,
        typer.Option(
            help=options.PATTERN_HELP, show_default=f"{options.DEFAULT_PATTERN}, or the zeros of --weights"
        ),
    ] = None,
    sparsity: options.Sparsity = None,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint.", show_default="random weights")] = None,
    batch: options.Batch = 32,
    tokens: options.Tokens = 128,
    input_shape: options.InputShape = None,
    compile_sparse: Annotated[
        bool, typer.Option("--compile-sparse", help="Also run the accelerated model under torch.compile.")
    ] = False,
    dtype: options.Dtype = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Time a whole accelerated model against the dense one under torch.compile with freezing."""
    if weights is None or pattern is not None or sparsity is not None:
        pattern, sparsity = options.mask_or_default(pattern, sparsity)
    chosen = options.choose_device(device)
    source = open_model(
        ModelRequest(model, weights, random=True, input_shape=options.parse_shape(input_shape), tokens=tokens)
    )
    source.check(source.inputs.random(1))
    network = Network(
        model, partial(copy_model, source.model), source.inputs.random, is_random=weights is None
    )
    case = ModelCase(network, pattern, sparsity, batch, options.choose_dtype(dtype, chosen), compile_sparse)
    with progress_bars():
        result = measure_model(case, chosen)
    show(result, as_json)
