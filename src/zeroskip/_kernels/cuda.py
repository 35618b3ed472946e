"""The host's half of the structs in include/, and a step that launches a CUDA kernel."""

import ctypes
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.problem import ACTIVATIONS, Epilogue, Problem, Step
from zeroskip._model.rounding import FP8
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import Field, Long, lay_out
from zeroskip._runtime.launch import Launch
from zeroskip._runtime.nvrtc import Variant
from zeroskip._runtime.streams import current_stream
from zeroskip._runtime.tensor_map import TensorMap

_INCLUDE_FOLDER = Path(__file__).with_name("include")

DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
TYPE_CODES = DTYPE_CODES | {torch.int8: 3, FP8: 4, torch.int32: 5}
HALF_DTYPES = (torch.float16, torch.bfloat16)

LARGEST_FILTER = 15
"""`Window` has one bit for each filter row and column."""
MOST_POSITIONS = 2**31 - 2**16
"""Positions are counted in 32 bits, past the end of the last tile."""


def why_not_cuda(
    problem: Problem, dtypes: Collection[torch.dtype] = DTYPE_CODES, *, tensor_cores: bool = False
) -> str | None:
    """Why kernels for these dtypes cannot be compiled for the problem's device, in words for the user."""
    gpu, dtype = problem.gpu, problem.dtype
    if dtype not in dtypes:
        *others, last = (str(each).removeprefix("torch.") for each in dtypes)
        return f"it computes in {', '.join(others)} and {last}, not in {dtype}"
    if gpu is None:
        return f"it needs an NVIDIA GPU, and the layer is on {problem.device}"
    if tensor_cores and gpu.capability < (8, 0):
        return f"it needs an Ampere or newer GPU (sm_80), and {gpu.name} is {gpu.architecture}"
    major, minor = (8, 0) if dtype == torch.bfloat16 else (7, 5)
    if gpu.capability < (major, minor):
        return f"in {dtype} it needs sm_{major}{minor} or newer, and {gpu.name} is {gpu.architecture}"
    return None


def has_cuda_kernels(problem: Problem) -> bool:
    """Whether a kernel without tensor cores can be compiled for the problem."""
    return why_not_cuda(problem) is None and nvrtc.why_unavailable() is None


def variant_for(source: Path, dtype: torch.dtype, activation: str | None, **constants: int) -> Variant:
    """Adds the layer headers, and the constants that common.cuh and epilogue.cuh need."""
    smooth = 0 if activation == "relu" else ACTIVATIONS.index(activation)
    return Variant.of(
        source, _INCLUDE_FOLDER, DTYPE=DTYPE_CODES[dtype], SMOOTH_ACTIVATION=smooth, **constants
    )


def type_constants(problem: Problem) -> dict[str, int]:
    """What eight_bits.cuh needs. There are none unless a tensor has eight bits."""
    if not problem.is_eight_bit:
        return {}
    residual = problem.residual_dtype if problem.residual else problem.output_dtype
    types = {"X_TYPE": problem.dtype, "RESIDUAL_TYPE": residual, "Y_TYPE": problem.output_dtype}
    return {name: TYPE_CODES[dtype] for name, dtype in types.items()}


def addresses(epilogue: Epilogue, y: Tensor) -> list[int]:
    """The end of `Operands` in eight bits."""
    scale, bias, residual, scales = epilogue
    return [0 if each is None else each.data_ptr() for each in (scale, bias, residual, y, *scales)]


def divisor_bytes(*values: int) -> bytes:
    """A `Divisor` of common.cuh for each, by Granlund and Montgomery's method."""
    fields = []
    for value in values:
        shift = (value - 1).bit_length()
        fields += [value, ctypes.c_int32(2**32 * (2**shift - value) // value + 1).value, shift]
    return lay_out(*fields)


@lru_cache(maxsize=256)
def layer_bytes(problem: Problem, *, batch_first: bool = False) -> bytes:
    """`Layer` of layer.cuh, for a problem with no pool or a kernel that pools.

    Positions are numbered with the batch running fastest if it does so in x, or with `batch_first`.
    """
    x, y, convolution = problem.x, problem.y, problem.convolution
    batch, _, out_height, out_width = y.shape
    batch_runs_fastest = batch_first or x.strides[0] == 1
    fastest = batch if batch_runs_fastest else out_height * out_width
    sizes = (batch, *x.shape[2:], *y.shape[2:], y.positions, problem.group_channels, *problem.filter)
    return lay_out(
        *map(Long, (*x.strides, *problem.residual_strides, *y.strides)),
        *sizes,
        *convolution.stride,
        *convolution.padding,
        *convolution.dilation,
        ACTIVATIONS.index(problem.activation),
        problem.bias_dtype == torch.float32,
        batch_runs_fastest,
        divisor_bytes(fastest, out_width, problem.group_channels, problem.filter[1], *convolution.dilation),
    )


def persistent_blocks(problem: Problem, tiles: int, resident: int) -> int:
    """No more blocks than the rounds need: an equal number of tiles each evens out uneven tiles."""
    return math.ceil(tiles / math.ceil(tiles / (resident * problem.target.multiprocessors)))


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


def cuda_step(
    variant: Variant,
    device: torch.device,
    grid: Grid,
    *fields: Field,
    entry: str = "kernel",
    x_map: TensorMap | None = None,
) -> Step:
    """Launches a kernel whose one argument holds the descriptor of x if any, `Operands`, then `fields`."""
    fixed, maps = lay_out(*fields), x_map is not None
    pointers = 9 if "X_TYPE" in dict(variant.constants) else 5
    launch = Launch(
        variant, device, pointers=pointers, fixed=fixed, entry=entry, tensor_maps=maps, **grid._asdict()
    )
    if pointers == 9:
        return _with_scales(launch, x_map, fields)
    if x_map is None:
        return CudaStep(launch.on_five_pointers(), device.index, fields, launch)
    return CudaStep(lambda stream, x, *others: launch.on(stream, x_map(x), x, *others), device.index, fields)


def _with_scales(launch: Launch, x_map: TensorMap | None, fields: Sequence[Field]) -> Step:
    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> object:
        launch(*([x_map(x.data_ptr())] if x_map else []), x.data_ptr(), *addresses(epilogue, y))
        return fields  # Naming them here keeps their tensors alive as long as the step.

    return step


class KernelConfig:
    """A configuration of the .cu file that is named like its subclass's module."""

    constants: ClassVar[tuple[str, ...]] = ()
    """The source's compile-time constants that are attributes here, in lower case."""
    _source: ClassVar[Path]

    def __init_subclass__(cls) -> None:
        cls._source = Path(inspect.getfile(cls)).with_suffix(".cu")

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {}

    def variant(self, problem: Problem, **chosen: int) -> Variant:
        own = {name: getattr(self, name.lower()) for name in self.constants} | self.other_constants(problem)
        own |= type_constants(problem) | chosen
        return variant_for(self._source, problem.float_dtype, problem.activation, **own)

    def step(self, problem: Problem, grid: Grid, *fields: Field, x_map: TensorMap | None = None) -> Step:
        return cuda_step(self.variant(problem), problem.device, grid, *fields, x_map=x_map)


@dataclass(frozen=True, slots=True)
class CudaStep:
    """A step that is one launch."""

    launch: Callable[..., None]
    """Takes a stream and the addresses of the five operands."""
    device_index: int
    fields: Sequence[Field]
    """Their tensors are kept alive as long as the step."""
    kernel: Launch | None = None
    """What `launch` starts, unless it needs a tensor map too."""

    def __call__(self, x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        scale, bias, residual, _ = epilogue
        self.launch(
            current_stream(self.device_index),
            x.data_ptr(),
            0 if scale is None else scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            y.data_ptr(),
        )
