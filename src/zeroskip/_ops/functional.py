"""`linear` and `conv2d`: the public calls, which turn their arguments into an operation."""

from collections.abc import Sequence
from typing import Any, cast, get_args

import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._kernels.layout import Layout, layout_of
from zeroskip._kernels.problem import ACTIVATIONS, Convolution, Pair, Pool
from zeroskip._ops.compiled import run
from zeroskip._ops.operation import Operation

_LAYOUTS: tuple[Layout, ...] = get_args(Layout)


def linear(
    x: Tensor,
    w: StoredWeight,
    bias: Tensor | None = None,
    *,
    kernel: str | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    layout: str | None = None,
) -> Tensor:
    """`activation(F.linear(x, w, bias) + residual)` with a packed weight.

    `kernel` forces one family of kernels and raises where it cannot serve. `activation` is "relu", "gelu",
    "gelu_tanh" or "silu". The output has the input's layout, unless `layout` is "standard" or
    "feature_major".
    """
    _check_types(x, w, bias, residual, kernel)
    operation = Operation(None, _activation(activation), None, _layout(layout), kernel)
    return run(operation, x, w, None, bias, residual)


def conv2d(
    x: Tensor,
    w: StoredWeight,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    max_pool: int | Sequence[int] | None = None,
    layout: str | None = None,
) -> Tensor:
    """`max_pool(activation(F.conv2d(x, w, bias, ...) + residual))` with a packed weight.

    `max_pool=k` is k x k at stride k, and `(size, stride, padding)` is any other. `layout` may also be
    "channels_last". The other arguments are those of `linear` and `F.conv2d`.
    """
    _check_types(x, w, bias, residual, kernel)
    if not isinstance(groups, int) or groups < 1:
        raise ZeroskipError(f"groups must be a positive integer, not {groups!r}.")
    unbatched = x.ndim == 3
    if unbatched:
        x, residual = x[None], None if residual is None else residual[None]
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    chosen_layout = _layout(layout)
    if isinstance(padding, str):
        padding, (bottom, right) = _named_padding(padding, w.shape[-2:], strides, dilations)
        if (bottom or right) and x.ndim == 4:
            chosen_layout = chosen_layout or layout_of(x, is_linear=False)
            x = F.pad(x, (0, right, 0, bottom))
    convolution = Convolution(strides, _pair("padding", padding, 0), dilations, groups)
    operation = Operation(convolution, _activation(activation), _pool(max_pool), chosen_layout, kernel)
    y = run(operation, x, w, None, bias, residual)
    return y[0] if unbatched else y


def _check_types(x: Any, w: Any, bias: Any, residual: Any, kernel: Any) -> None:
    if not isinstance(w, StoredWeight):
        raise ZeroskipError(
            f"the weight must be packed, and this is a {type(w).__name__}. Use zeroskip.pack."
        )
    if not (
        isinstance(x, Tensor) and isinstance(bias, Tensor | None) and isinstance(residual, Tensor | None)
    ):
        raise ZeroskipError("the input must be a tensor, and the bias and the residual tensors or None.")
    if not isinstance(kernel, str | None):
        raise ZeroskipError(f"kernel must be a name such as 'vector', or None, not {kernel!r}.")


def _activation(name: str | None) -> str | None:
    if name not in ACTIVATIONS:
        raise ZeroskipError(f"unknown activation {name!r}. Use one of {ACTIVATIONS}.")
    return name


def _layout(name: str | None) -> Layout | None:
    if name is None:
        return None
    spelled = str(name).replace("-", "_")
    if spelled not in _LAYOUTS:
        raise ZeroskipError(f"unknown layout {name!r}. Use one of {_LAYOUTS}.")
    return spelled


def _pair(name: str, value: int | Sequence[int], least: int) -> Pair:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2) or not all(isinstance(each, int) and each >= least for each in values):
        raise ZeroskipError(f"{name} must be one or two integers of {least} or more, not {value!r}.")
    return cast(Pair, (values[0], values[-1]))


def _named_padding(name: str, filter: Sequence[int], stride: Pair, dilation: Pair) -> tuple[Pair, Pair]:
    """The padding of every side, and what the bottom and the right need beyond it."""
    if name == "valid":
        return (0, 0), (0, 0)
    if name != "same" or stride != (1, 1):
        raise ZeroskipError(f"padding={name!r} is not allowed. Use numbers, 'valid', or 'same' at stride 1.")
    height, width = dilation[0] * (filter[0] - 1), dilation[1] * (filter[1] - 1)
    return (height // 2, width // 2), (height % 2, width % 2)


def _pool(max_pool: int | Sequence[int] | None) -> Pool | None:
    if max_pool is None:
        return None
    values: tuple[Any, ...] = (
        tuple(max_pool) if isinstance(max_pool, tuple | list) else (max_pool, max_pool, 0)
    )
    if len(values) == 3 and all(isinstance(each, int) for each in values):
        pool = Pool(*values)
        if pool.size >= 1 and pool.stride >= 1 and 0 <= pool.padding <= pool.size // 2:
            return pool
    raise ZeroskipError(
        f"max_pool must be a size or (size, stride, padding), with a padding of at most half the size, "
        f"not {max_pool!r}."
    )
