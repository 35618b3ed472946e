"""What a kernel family is asked to compute, and what it must offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._formats import DenseWeight, Form, QuantizedWeight, StoredWeight
from zeroskip._kernels.layout import Quad, Strided
from zeroskip._model.rounding import FP8, LARGEST
from zeroskip._runtime.gpu import Gpu, gpu_of

Pair = tuple[int, int]

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
"""Kernels know an activation by its place here."""


IN_FLOATING_POINT = "computed in floating point, for lack of a faster eight-bit kernel on this device"


class Convolution(NamedTuple):
    """A linear layer is the default one, over a 1 x 1 image."""

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class Pool(NamedTuple):
    """A square max pool."""

    size: int
    stride: int
    padding: int

    def output_size(self, size: int) -> int:
        return (size + 2 * self.padding - self.size) // self.stride + 1


NO_POOL = Pool(1, 1, 0)


@dataclass(frozen=True)
class Problem:
    """y = pool(activation(conv(x, weight) * scale + bias + residual)), with every size and stride known.

    `Scales` says what changes where a tensor has eight bits.
    """

    x: Strided
    y: Strided
    dtype: torch.dtype
    """Of x."""
    device: torch.device
    filter: Pair = (1, 1)
    convolution: Convolution = Convolution()  # noqa: RUF009
    has_scale: bool = False
    """A scale is always float32."""
    bias_dtype: torch.dtype | None = None
    """float32 or `float_dtype`. None without a bias."""
    residual: Strided | None = None
    activation: str | None = None
    pool: Pool | None = None
    allow_tf32: bool = False
    weight_dtype: torch.dtype = None  # type: ignore[assignment]
    output_dtype: torch.dtype = None  # type: ignore[assignment]
    """Both default to `dtype` when the problem is made, so `replace(dtype=...)` must name them too."""
    has_rounded_residual: bool = False
    """Whether the residual has the weight's eight bits. Otherwise it has `float_dtype`."""
    float_dtype: torch.dtype = None  # type: ignore[assignment]
    """Of whichever of y, the residual and the bias are not in eight bits. It defaults to `output_dtype`."""
    sample_scales: int = 0
    """The length of `Scales.sample`: the batch, 1 for all of it, or 0 without any."""

    def __post_init__(self) -> None:
        if self.weight_dtype is None:
            object.__setattr__(self, "weight_dtype", self.dtype)
        if self.output_dtype is None:
            object.__setattr__(self, "output_dtype", self.dtype)
        if self.output_dtype not in LARGEST:
            object.__setattr__(self, "float_dtype", self.output_dtype)
        elif self.float_dtype is None:
            object.__setattr__(self, "float_dtype", torch.float32)

    @property
    def is_eight_bit(self) -> bool:
        """Whether any tensor but the weight has eight bits."""
        return self.dtype in LARGEST or self.output_dtype in LARGEST or self.has_rounded_residual

    @property
    def residual_dtype(self) -> torch.dtype:
        return self.weight_dtype if self.has_rounded_residual else self.float_dtype

    @property
    def gpu(self) -> Gpu | None:
        return gpu_of(self.device)

    @property
    def target(self) -> Gpu:
        """The GPU, once a refusal has made sure of one."""
        gpu = gpu_of(self.device)
        assert gpu is not None
        return gpu

    @property
    def outputs(self) -> list[Strided]:
        """y, and the residual that is read in step with it."""
        return [self.y] if self.residual is None else [self.y, self.residual]

    @property
    def residual_strides(self) -> Quad:
        return self.residual.strides if self.residual else (0, 0, 0, 0)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matrix product at each position."""
        return self.filter == (1, 1) and self.convolution[:2] == ((1, 1), (0, 0))

    @property
    def has_epilogue(self) -> bool:
        return any(
            (self.is_eight_bit, self.has_scale, self.bias_dtype, self.residual, self.activation, self.pool)
        )

    @property
    def unpooled_shape(self) -> Quad:
        height, width = convolved_size(self.x.shape[2:], self.filter, self.convolution)
        return self.y.shape[0], self.y.shape[1], height, width

    @property
    def group_filters(self) -> int:
        return self.y.shape[1] // self.convolution.groups

    @property
    def group_channels(self) -> int:
        return self.x.shape[1] // self.convolution.groups

    @property
    def has_narrow_groups(self) -> bool:
        """Whether a vector of 16 filters would span several groups, and so be mostly padding."""
        return self.convolution.groups > 1 and self.group_filters < 16

    def flattened(self) -> "Problem":
        """A pointwise feature-major convolution as a linear layer, whose batch size no longer matters."""
        return self._viewed(Strided.as_tokens) or self

    def in_one_row(self, *orders: tuple[int, ...]) -> "Problem":
        """A pointwise layer with its positions in one row, along the first of these axes that merge."""
        views = (self._viewed(partial(Strided.in_one_row, axes=axes)) for axes in orders)
        return next(filter(None, views), self)

    def _viewed(self, view: Callable[[Strided], Strided | None]) -> "Problem | None":
        x, y, residual = view(self.x), view(self.y), self.residual and view(self.residual)
        keeps_samples = self.sample_scales <= 1 or (x and x.shape[0] == self.x.shape[0])
        if (
            self.is_pointwise
            and self.pool is None
            and x
            and y
            and (residual or self.residual is None)
            and keeps_samples
        ):
            return replace(self, x=x, y=y, residual=residual)
        return None


def convolved_size(image: Sequence[int], filter: Sequence[int], convolution: Convolution) -> Pair:
    height, width = (
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, padding, dilation in zip(image, filter, *convolution[:3], strict=True)
    )
    return height, width


class Scales(NamedTuple):
    """What the numbers of eight-bit tensors stand for. Each is a contiguous float32 vector, or absent.

        v = product * weight[channel] * sample[n] * scale + bias + residual * residual[channel]
        y = round(pool(activation(v)) / output[channel])

    A product of eight-bit operands always has `weight`, and has `residual` and `output` exactly where that
    tensor has eight bits. `round` is `in_eight_bits` of _model/rounding.py.
    """

    weight: Tensor | None = None
    sample: Tensor | None = None
    """For each token or image of the batch, or one for all. It may be NaN."""
    residual: Tensor | None = None
    output: Tensor | None = None


NO_SCALES = Scales()


class Epilogue(NamedTuple):
    """The tensors that join a product before its activation: `product * scale + bias + residual`."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    scales: Scales = NO_SCALES


NO_EPILOGUE = Epilogue()

Step = Callable[[Tensor, Epilogue, Tensor], object]
"""step(x, epilogue, y) writes y.

Of x, residual and y only the memory counts: their shapes and strides are the problem's, and the tensors
may have another rank. A step runs on the current stream, never waits for it, and keeps no state.
"""


def why_not_dense(weight: StoredWeight) -> str | None:
    """The refusal of a family that reads only dense weights."""
    if isinstance(weight, DenseWeight):
        return None
    return f"it needs pack(weight, 'dense'), and the pattern is {weight.pattern}"


class Family(ABC):
    """One method's kernels, and all that a planner may know of them.

    A configuration is a frozen dataclass, whose repr names it in the cache.
    """

    name: str
    skips_input_zeros: bool = False
    """Whether it is fast only on an input with many zeros. It then runs only where it is named."""
    unpacks: bool = False
    """Whether it reads a weight only through `to_matrix`, and so takes any."""
    reach: float = math.inf
    """It should serve inputs of up to this many times the size at which it was timed."""
    unpruned_form: Form = "widened"
    """How it reads a weight whose zeros it does not skip: as vectors with every column kept, or dense."""

    def refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        """Why it cannot serve, in words for the user. None if it can."""
        if isinstance(weight, QuantizedWeight) and not self.unpacks:
            return "its weight is in eight bits and its input is not"
        x, w, y = problem.dtype, problem.weight_dtype, problem.output_dtype
        if not self.takes_dtypes(x, w, y):
            if w in LARGEST:
                return f"it does not run {'fp8' if w == FP8 else 'int8' if x == w else 'int8-weights'}"
            return f"it does not mix an input in {x}, a weight in {w} and an output in {y}"
        return self.own_refusal(problem, weight)

    def takes_dtypes(self, x: torch.dtype, weight: torch.dtype, y: torch.dtype) -> bool:
        return x == weight == y and x not in LARGEST

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        """Any reason but the mix of dtypes."""
        return None

    @abstractmethod
    def configs(self, problem: Problem, weight: Any) -> Sequence[Hashable]:
        """The configurations worth timing. The first is the one to use without timing."""

    @abstractmethod
    def prepare(self, problem: Problem, weight: Any, config: Any) -> Step:
        """Compiles and arranges whatever the step needs. Several threads may call it at once."""

    def depends_on_input_zeros(self, problem: Problem) -> bool:
        """Whether a time that was measured on one share of zeros says little of another."""
        return self.skips_input_zeros

    def is_promising(self, problem: Problem, weight: Any) -> bool:
        """Whether a call that names no kernel should use it, before anything has been timed."""
        return True

    def remark(self, problem: Problem, weight: StoredWeight, config: Any) -> str | None:
        """For the user, where a configuration does not use the zeros or the precision that it is given."""
        return None

    def least_microseconds(self, problem: Problem, weight: StoredWeight, input_zeros: float) -> float:
        """A lower bound on its time at this share of zeros in x. A faster rival saves timing it."""
        return 0

    def gains_on_unpruned(self, problem: Problem) -> bool:
        """Whether it is worth timing against the library on a conv with no zeros to skip."""
        return False

    def is_meant_for(self, weight: StoredWeight) -> bool:
        """Whether its refusal is the one to show a user for this weight's pattern and device."""
        return False
