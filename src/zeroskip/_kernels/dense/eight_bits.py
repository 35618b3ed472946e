"""The dense family on eight-bit operands: a library's sums, then one pass for the scales and the rest.

A convolution is lowered to a matrix product, since the libraries' own may round (Winograd, FFT).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import DenseWeight, StoredWeight
from zeroskip._formats.quantized import as_bytes
from zeroskip._kernels.cuda import HALF_DTYPES
from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Epilogue, Problem, Step
from zeroskip._kernels.staging import buffer
from zeroskip._model.rounding import FP8, LARGEST
from zeroskip._runtime.memory import tensor_maker
from zeroskip._runtime.products import integer_product, scaled_product

_EXACT_DEPTH = 1024
"""So many products of int8 sum to less than 2^24, which float32 holds exactly."""
_INT32_DEPTH = 2**17
_FLOAT16_DEPTH = 8192
_MOST_LOWERED_ELEMENTS = 2**26
_LIBRARY_MULTIPLE, _FEWEST_INTEGER_ROWS = 16, 32


@dataclass(frozen=True)
class Widened:
    """Widens both operands to a floating type that holds them exactly. It serves any layer and device."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        has_tensor_cores = problem.gpu is not None and problem.gpu.capability >= (8, 0)
        dtype = torch.bfloat16 if has_tensor_cores else torch.float32
        product = partial(torch.bmm, out_dtype=torch.float32) if has_tensor_cores else torch.bmm
        matrix, depth = _matrix_source(weight, dtype), weight.matrix_shape[1]
        is_split = problem.dtype == torch.int8 and depth > _EXACT_DEPTH
        total = torch.int32 if depth <= _INT32_DEPTH else torch.int64

        def multiply(patches: Tensor, filters: Tensor) -> Tensor:
            filters = filters.unflatten(0, (len(patches), -1)).mT
            with torch.autocast(problem.device.type, enabled=False):
                if is_split:
                    pieces = zip(patches.split(_EXACT_DEPTH, 2), filters.split(_EXACT_DEPTH, 1), strict=True)
                    sums = product(*next(pieces)).to(total)
                    for pair in pieces:
                        sums += product(*pair).to(total)
                else:
                    sums = product(patches, filters)
            return sums.transpose(0, 1).flatten(1).float()

        return _prepare_lowered(problem, dtype, matrix, multiply, torch.float32)


@dataclass(frozen=True)
class IntegerProduct:
    """cuBLAS in int8."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        def multiply(patches: Tensor, filters: Tensor) -> Tensor:
            rows = patches.shape[1]
            if rows >= _FEWEST_INTEGER_ROWS:
                return integer_product(patches[0], filters.t())
            return integer_product(F.pad(patches[0], (0, 0, 0, _FEWEST_INTEGER_ROWS - rows)), filters.t())[
                :rows
            ]

        return _prepare_lowered(
            problem, torch.int8, _matrix_source(weight, torch.int8), multiply, torch.int32
        )


@dataclass(frozen=True)
class Fp8Product:
    """cuBLAS in fp8."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        one = weight.derive("one", partial(torch.ones, (), dtype=torch.float32, device=problem.device))

        def multiply(patches: Tensor, filters: Tensor) -> Tensor:
            return scaled_product(patches[0], filters.t(), one, one, out_dtype=torch.float32)

        return _prepare_lowered(problem, FP8, _matrix_source(weight, FP8), multiply, torch.float32)


@dataclass(frozen=True)
class ScaledFp8Product:
    """The same where the library can apply the whole epilogue, which saves a pass."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        matrix, staged = _matrix_source(weight, FP8), _prepare_channels_last(problem, FP8)
        tokens, rows = problem.y.positions, problem.y.shape[1]

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            _, bias, _, (by_row, by_token, _, _) = epilogue
            assert by_row is not None
            by_token = by_row.new_ones(tokens) if by_token is None else by_token.expand(tokens).contiguous()
            scaled_product(
                staged(x).view(tokens, -1),
                matrix().t(),
                _aligned(by_token)[:, None],
                _aligned(by_row)[None],
                None if bias is None else _aligned(bias),
                out_dtype=y.dtype,
                out=y.as_strided((tokens, rows), (rows, 1)),
            )

        return step


@dataclass(frozen=True)
class Float16Convolution:
    """cuDNN, for groups. It rounds the sums to 11 bits, so it serves only where y has no more."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        # Dividing the weight by this is exact, and keeps every sum within the range of float16.
        factor = 2.0 ** math.ceil(
            math.log2(weight.matrix_shape[1] * (LARGEST[problem.dtype] + 1) ** 2 / 65504)
        )
        matrix = _matrix_source(weight, torch.float16, factor)
        staged = _prepare_channels_last(problem, torch.float16)

        @lru_cache(maxsize=2)
        def epilogue_for(strides: tuple[int, ...]) -> Step:
            return _prepare_rest(problem, Strided.of(problem.unpooled_shape, strides), torch.float16)

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            filters = matrix().view(problem.y.shape[1], *problem.filter, -1).permute(0, 3, 1, 2)
            with torch.autocast(problem.device.type, enabled=False):
                sums = F.conv2d(staged(x).permute(0, 3, 1, 2), filters, None, *problem.convolution)
            assert epilogue.scales.weight is not None
            scales = epilogue.scales._replace(weight=epilogue.scales.weight * factor)
            epilogue_for(sums.stride())(sums, epilogue._replace(scales=scales), y)

        return step


Config = Widened | IntegerProduct | Fp8Product | ScaledFp8Product | Float16Convolution


def eight_bit_configs(problem: Problem, weight: StoredWeight) -> list[Config]:
    return [*_library_configs(problem, *weight.matrix_shape), Widened()]


def _library_configs(problem: Problem, rows: int, depth: int) -> list[Config]:
    if problem.gpu is None or problem.gpu.capability < (8, 0):
        return []
    if problem.convolution.groups > 1:
        return (
            [Float16Convolution()] if problem.float_dtype in HALF_DTYPES and depth <= _FLOAT16_DEPTH else []
        )
    if rows % _LIBRARY_MULTIPLE or depth % _LIBRARY_MULTIPLE:
        return []
    if problem.dtype == torch.int8:
        return [IntegerProduct()] if depth <= _INT32_DEPTH else []
    if problem.gpu.capability < (8, 9):
        return []
    return [ScaledFp8Product(), Fp8Product()] if _is_only_scaled(problem) else [Fp8Product()]


def _is_only_scaled(problem: Problem) -> bool:
    y, is_tokens = problem.y, problem.x.shape[2:] == (1, 1)
    has_more = problem.has_scale or problem.residual or problem.activation or problem.pool
    has_types = problem.output_dtype in HALF_DTYPES and problem.bias_dtype in (None, problem.output_dtype)
    is_matrix = problem.is_pointwise and y == buffer(y.shape, "channels_last")
    return is_matrix and has_types and not has_more and (is_tokens or problem.sample_scales <= 1)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _matrix_source(weight: StoredWeight, dtype: torch.dtype, divisor: float = 1) -> Callable[[], Tensor]:
    """A dense weight is converted once, unless memory counts. Any other is unpacked for each call."""
    twin, own_dtype = as_bytes(weight), weight.dtype

    def convert() -> Tensor:
        matrix = _aligned(twin.to_matrix().contiguous()).view(own_dtype).to(dtype)
        return matrix if divisor == 1 else matrix / divisor

    if not isinstance(weight, DenseWeight) or (weight.saves_memory and dtype != own_dtype):
        return convert
    matrix = weight.derive((dtype, divisor), convert)
    return lambda: matrix


def _prepare_channels_last(problem: Problem, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Gives x as a contiguous [batch, height, width, channels]."""
    batch, channels, height, width = problem.x.shape
    place = buffer(problem.x.shape, "channels_last")
    shape, strides = (
        (batch, height, width, channels),
        (height * width * channels, width * channels, channels, 1),
    )
    if problem.x == place and dtype == problem.dtype:
        return lambda x: x.as_strided(shape, strides)
    copy = prepare_epilogue(Problem(problem.x, place, problem.dtype, problem.device, output_dtype=dtype))
    new = tensor_maker(shape, strides, dtype, problem.device)

    def staged(x: Tensor) -> Tensor:
        copy(x, NO_EPILOGUE, result := new())
        return result

    return staged


def _patches(problem: Problem, images: Tensor) -> Tensor:
    """[groups, positions, depth] of channels-last images."""
    (down, across), (top, left), dilation, groups = problem.convolution
    dtype, positions = images.dtype, len(images) * math.prod(problem.unpooled_shape[2:])
    if problem.is_pointwise:
        return images.view(positions, groups, -1).transpose(0, 1)
    if dtype in LARGEST:  # PyTorch copies an element at a time.
        images = images.view(torch.int64 if problem.group_channels % 8 == 0 else torch.int8)
    if top or left:
        images = F.pad(images, (0, 0, left, left, top, top)).contiguous()
    channels = images.shape[3] // groups
    column = groups * channels
    row = images.shape[2] * column
    windows = images.as_strided(
        (groups, len(images), *problem.unpooled_shape[2:], *problem.filter, channels),
        (
            channels,
            images.shape[1] * row,
            down * row,
            across * column,
            dilation[0] * row,
            dilation[1] * column,
            1,
        ),
    )
    return windows.contiguous().view(-1).view(dtype).view(groups, positions, -1)


def _prepare_lowered(
    problem: Problem,
    dtype: torch.dtype,
    matrix: Callable[[], Tensor],
    multiply: Callable[[Tensor, Tensor], Tensor],
    sums_dtype: torch.dtype,
) -> Step:
    """`multiply` takes patches in `dtype` and the matrix, and gives [positions, rows]."""
    staged = _prepare_channels_last(problem, dtype)
    rest = _prepare_rest(problem, buffer(problem.unpooled_shape, "channels_last"), sums_dtype)
    per_image = problem.x.shape[1] * math.prod((*problem.filter, *problem.unpooled_shape[2:]))
    batch = problem.x.shape[0]
    at_once = batch if problem.is_pointwise else max(1, _MOST_LOWERED_ELEMENTS // per_image)

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        images, filters = staged(x), matrix()
        if at_once >= batch:
            sums = multiply(_patches(problem, images), filters)
        else:
            sums = torch.cat([multiply(_patches(problem, some), filters) for some in images.split(at_once)])
        rest(sums.contiguous(), epilogue, y)

    return step


def _prepare_rest(problem: Problem, sums: Strided, dtype: torch.dtype) -> Step:
    return prepare_epilogue(replace(problem, x=sums, dtype=dtype, filter=(1, 1), convolution=Convolution()))
