"""`zeroskip bench linear` and `conv`. Shfl-BW's benchmarks have other names for the flags; both work."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from zeroskip._bench import Conv, LayerCase, Linear, measure_layer
from zeroskip._bench.cases import Layer
from zeroskip._bench.data import mask_in
from zeroskip._cli import options
from zeroskip._cli.output import show
from zeroskip._errors import ZeroskipError
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import Pair

_SHFL_BW = "Flags of Shfl-BW's benchmarks"


class LayoutChoice(StrEnum):
    feature_major = "feature-major"
    standard = "standard"
    channels_last = "channels-last"
    best = "best"


class SparsityType(StrEnum):
    block = "block"


Pattern = Annotated[str | None, typer.Option(help=options.PATTERN_HELP, show_default=options.DEFAULT_PATTERN)]
Kernel = Annotated[
    str | None, typer.Option(help="One family, such as vector.", show_default="the fastest that skips zeros")
]
LayoutOption = Annotated[
    LayoutChoice | None,
    typer.Option(
        help="Of the input and the output.", show_default="feature-major on a GPU, standard on a CPU"
    ),
]
Matrix = Annotated[
    Path | None, typer.Option(help="A .smtx, .mtx, .npz or .npy file that gives the shape and the zeros.")
]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Let both sides round float32 to TF32.")]
Uneven = Annotated[bool, typer.Option("--uneven", help="Let the groups' lengths vary threefold.")]
Density = Annotated[
    float | None, typer.Option("--d", help="Density: 1 - sparsity.", rich_help_panel=_SHFL_BW)
]
Type = Annotated[
    SparsityType | None, typer.Option(help="block means V x 1 vectors.", rich_help_panel=_SHFL_BW)
]
BlockSize = Annotated[int | None, typer.Option(help="V of vector:V.", rich_help_panel=_SHFL_BW)]
RowPermute = Annotated[
    bool, typer.Option("--row-permute", help="shuffled:V in place of vector:V.", rich_help_panel=_SHFL_BW)
]


def linear(
    out_features: Annotated[
        int | None, typer.Option("--out", "--m", min=1, help="Output features.", show_default="4096")
    ] = None,
    in_features: Annotated[
        int | None, typer.Option("--in", "--k", min=1, help="Input features.", show_default="4096")
    ] = None,
    tokens: Annotated[int, typer.Option("--tokens", "--n", min=1)] = 4096,
    pattern: Pattern = None,
    sparsity: options.Sparsity = None,
    uneven: Uneven = False,
    matrix: Matrix = None,
    kernel: Kernel = None,
    layout: LayoutOption = None,
    dtype: options.Dtype = None,
    tf32: Tf32 = False,
    rivals: options.Rivals = False,
    device: options.Device = None,
    as_json: options.Json = False,
    density: Density = None,
    sparsity_type: Type = None,
    block_size: BlockSize = None,
    row_permute: RowPermute = False,
) -> None:
    """Time one Linear layer against dense."""
    layer = Linear(*_widths(matrix, (out_features, in_features), (4096, 4096)), tokens)
    case = _case(layer, pattern, sparsity, density, sparsity_type, block_size, row_permute, uneven, matrix)
    _run(replace(case, kernel=kernel, tf32=tf32, rivals=rivals), layout, dtype, device, as_json)


def conv(
    batch: Annotated[int, typer.Option("--batch", "--B", min=1)] = 16,
    height: Annotated[int, typer.Option("--height", "--H", min=1, help="Of the input.")] = 14,
    width: Annotated[int | None, typer.Option("--width", "--W", min=1, show_default="the height")] = None,
    channels: Annotated[
        int | None, typer.Option("--in", "--C", min=1, help="Input channels.", show_default="512")
    ] = None,
    filters: Annotated[
        int | None, typer.Option("--out", "--F", min=1, help="Output channels.", show_default="2048")
    ] = None,
    filter_height: Annotated[int, typer.Option("--filter-height", "--R", min=1)] = 3,
    filter_width: Annotated[
        int | None, typer.Option("--filter-width", "--S", min=1, show_default="the filter's height")
    ] = None,
    stride: Annotated[int, typer.Option(min=1)] = 1,
    pattern: Pattern = None,
    sparsity: options.Sparsity = None,
    uneven: Uneven = False,
    matrix: Matrix = None,
    kernel: Kernel = None,
    layout: LayoutOption = None,
    dtype: options.Dtype = None,
    tf32: Tf32 = False,
    device: options.Device = None,
    as_json: options.Json = False,
    density: Density = None,
    sparsity_type: Type = None,
    block_size: BlockSize = None,
    row_permute: RowPermute = False,
) -> None:
    """Time one Conv2d layer, padded by half its filter, against dense."""
    image, filter = (height, width or height), (filter_height, filter_width or filter_height)
    filters, channels = _widths(matrix, (filters, channels), (2048, 512), filter[0] * filter[1])
    layer = Conv(batch, channels, filters, image, filter, stride)
    case = _case(layer, pattern, sparsity, density, sparsity_type, block_size, row_permute, uneven, matrix)
    _run(replace(case, kernel=kernel, tf32=tf32), layout, dtype, device, as_json)


def _case(
    layer: Layer,
    pattern: str | None,
    sparsity: float | None,
    density: float | None,
    sparsity_type: SparsityType | None,
    block_size: int | None,
    row_permute: bool,
    uneven: bool,
    matrix: Path | None,
) -> LayerCase:
    if sparsity_type or block_size is not None or row_permute:
        if pattern is not None:
            raise ZeroskipError(
                "--pattern and --sparsity-type, --block-size or --row-permute say the same. Give one."
            )
        pattern = f"{'shuffled' if row_permute else 'vector'}:{64 if block_size is None else block_size}"
    if density is not None:
        if sparsity is not None or not 0 < density <= 1:
            raise ZeroskipError("--d is the share of weights kept, such as 0.25, and replaces --sparsity.")
        sparsity = 1 - density
    if matrix is None:
        return LayerCase(layer, *options.mask_or_default(pattern, sparsity), uneven=uneven)
    if sparsity is not None or uneven:
        raise ZeroskipError("--matrix brings its own zeros. Leave --sparsity, --d and --uneven out.")
    return LayerCase(layer, pattern, matrix=matrix)


def _widths(matrix: Path | None, given: tuple[int | None, int | None], default: Pair, taps: int = 1) -> Pair:
    """Outputs and inputs. A file's columns run over the filter's taps, and then over the inputs."""
    if matrix is None:
        return given[0] or default[0], given[1] or default[1]
    rows, columns = mask_in(matrix).shape
    if columns % taps:
        raise ZeroskipError(
            f"{matrix} has {columns} columns, which a filter of {taps} taps does not divide. Set "
            "--filter-height."
        )
    found = rows, columns // taps
    if any(size not in (None, own) for size, own in zip(given, found, strict=True)):
        raise ZeroskipError(
            f"{matrix} has {found[0]} outputs and {found[1]} inputs. Leave --out and --in out."
        )
    return found


def _run(
    case: LayerCase,
    layout: LayoutChoice | None,
    precision: options.Precision | None,
    device_name: str | None,
    as_json: bool,
) -> None:
    device = options.choose_device(device_name)
    dtype = torch.float32 if case.tf32 and precision is None else options.choose_dtype(precision, device)
    if case.tf32 and (dtype != torch.float32 or device.type != "cuda"):
        raise ZeroskipError("--tf32 needs float32 and a GPU.")
    case = replace(case, layouts=_layouts(case.layer, layout, device), dtype=dtype)
    show(measure_layer(case, device), as_json)


def _layouts(layer: Layer, choice: LayoutChoice | None, device: torch.device) -> tuple[Layout, ...]:
    if choice is None:
        return ("feature_major" if device.type == "cuda" else "standard",)
    if choice is LayoutChoice.best:
        return layer.layouts
    if choice.name not in layer.layouts:
        raise ZeroskipError(f"a Linear has no {choice} layout. Use standard, feature-major or best.")
    return (choice.name,)
