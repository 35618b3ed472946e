"""What PyTorch's own functions do with a packed weight. Any call that is not handled here unpacks it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.tensor import HANDLERS, PackedWeight
from zeroskip._kernels.problem import NO_EPILOGUE, NO_SCALES, Epilogue
from zeroskip._ops.dispatch import Plan, plan_for
from zeroskip._ops.functional import as_2d, convolve
from zeroskip._ops.library import run
from zeroskip._ops.operation import Operation
from zeroskip._runtime.subclass import (
    is_any_autocast_enabled,
    is_forward_ad,
    is_traced,
    likeness_check,
    without_overrides,
)

aten = torch.ops.aten

_LINEAR = Operation(layout="standard")


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not _runs_packed(input, weight, bias, is_transposed=False) or len(weight.stored.shape) != 2:
        return NotImplemented
    y = _product(input, weight, bias)
    if _may_repeat(input, bias) and weight.rows is None and not _learns(weight):
        weight.recent = _repeater(
            plan_for(_LINEAR, input, weight.stored, Epilogue(bias=bias), weight.description), input, bias
        )
    return y


def _repeater(plan: Plan, x: Tensor, bias: Tensor | None) -> Callable[..., Tensor | None]:
    """Runs a call that is like this one. A small layer is bound by the host, so each step counts."""
    is_alike, new_tuple = likeness_check(x) if bias is None else likeness_check(x, bias), tuple.__new__

    def without_bias(x: Tensor, _: Any, bias: Any = None) -> Tensor | None:
        is_same = bias is None and is_alike(x) and not x.data_ptr() & 15
        return plan(x, NO_EPILOGUE) if is_same and not is_forward_ad() else None

    def with_bias(x: Tensor, _: Any, bias: Any = None) -> Tensor | None:
        is_same = is_alike(x, bias) and not x.data_ptr() & 15
        return (
            plan(x, new_tuple(Epilogue, (None, bias, None, NO_SCALES)))
            if is_same and not is_forward_ad()
            else None
        )

    return without_bias if bias is None else with_bias


def _may_repeat(x: Tensor, bias: Tensor | None) -> bool:
    """Whether the plan depends on nothing that the check of likeness leaves out."""
    learns = x.requires_grad or (bias is not None and bias.requires_grad)
    is_plain = not (is_traced(x) or learns or is_any_autocast_enabled() or x.data_ptr() & 15)
    return is_plain and not (x.is_cuda and x.dtype == torch.float32)  # TF32 may be switched at any time.


def _matmul(input: Tensor, other: Any, **options: Any) -> Any:
    is_ours = not options and _runs_packed(input, other, None, is_transposed=True)
    return _product(input, other, None) if is_ours else NotImplemented


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: Any) -> Any:
    if options or not _runs_packed(mat1, mat2, input, is_transposed=True) or mat1.ndim != 2:
        return NotImplemented
    return _product(mat1, mat2, input)


def _conv2d(input: Tensor, weight: Any, bias: Tensor | None = None, *geometry: Any, **named: Any) -> Any:
    if not _runs_packed(input, weight, bias, is_transposed=False) or input.ndim not in (3, 4):
        return NotImplemented
    with without_overrides():  # PyTorch's rule: the output is channels-last if either operand is.
        is_last = any(each.stride(-3) == 1 and not each.is_contiguous() for each in (input, weight))
    x, bias, casts = _operands(input, weight, bias)
    operation = Operation(layout="channels_last" if is_last else "standard", casts_weight=casts)
    return convolve(operation, x, weight, Epilogue(bias=bias), *geometry, **named)


def _conv1d(
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    if not _runs_packed(input, weight, bias, is_transposed=False, axes=3) or input.ndim not in (2, 3):
        return NotImplemented
    x, bias, casts = _operands(input, weight, bias)
    operation, geometry = (
        Operation(layout="standard", casts_weight=casts),
        as_2d(stride, padding, dilation, groups),
    )
    return convolve(operation, x.unsqueeze(-2), weight, Epilogue(bias=bias), *geometry).squeeze(-2)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On tokens that are not contiguous PyTorch would expand the weight for a batched product."""
    contiguous = {id(each): each.contiguous() for each in (query, key, value)}
    with without_overrides():
        query, key, value = (contiguous[id(each)] for each in (query, key, value))
        return F.multi_head_attention_forward(query, key, value, *args, **kwargs)


def _product(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    x, bias, casts = _operands(x, weight, bias)
    operation = _LINEAR._replace(casts_weight=casts, rows=weight.rows) if casts or weight.rows else _LINEAR
    return run(operation, x, weight, Epilogue(bias=bias))


def _runs_packed(x: Any, weight: Any, bias: Any, *, is_transposed: bool, axes: int | None = None) -> bool:
    if not isinstance(weight, PackedWeight) or weight.is_transposed != is_transposed:
        return False
    reshape = weight.reshape_to  # Of these only a Conv1d's has kernels.
    if (reshape and len(reshape.module_shape)) != axes or (reshape and reshape.transposed_groups):
        return False
    if isinstance(x, PackedWeight) or not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        return False
    if is_traced(x) and torch.onnx.is_in_onnx_export():  # ONNX has no such op, and gets those that unpack.
        if weight.precision is not None:
            raise ZeroskipError(
                "ONNX cannot hold a packed weight in eight bits. Export zeroskip.to_dense(model)."
            )
        return False
    return bias is None or bias.shape == (
        (len(range(*weight.rows)),) if weight.rows else weight.stored.shape[:1]
    )


def _learns(weight: PackedWeight) -> bool:
    with without_overrides():
        return weight.requires_grad


def _forget_recent(weight: PackedWeight, *_: Any, **__: Any) -> Any:
    weight.recent = None
    return NotImplemented


def _operands(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> tuple[Tensor, Tensor | None, bool]:
    """As autocast would have them, and whether it would cast the weight."""
    if torch.is_grad_enabled() and not x.requires_grad and _learns(weight):
        x = x.detach().requires_grad_()  # So that a backward pass reaches the layer, and raises.
    kind = x.device.type if is_any_autocast_enabled() else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return x, bias, False
    x = x.to(torch.get_autocast_dtype(kind))
    return x, bias if bias is None or bias.dtype == x.dtype else bias.float(), True


HANDLERS.update(dict.fromkeys((F.linear, aten.linear.default), _linear))
HANDLERS.update(dict.fromkeys((F.conv2d, aten.conv2d.default, aten.conv2d.padding), _conv2d))
HANDLERS.update(dict.fromkeys((F.conv1d, aten.conv1d.default, aten.conv1d.padding), _conv1d))
HANDLERS[F.multi_head_attention_forward] = _attention
HANDLERS.update(dict.fromkeys((torch.addmm, aten.addmm.default), _addmm))
HANDLERS.update(dict.fromkeys((torch.matmul, Tensor.matmul, aten.matmul.default, aten.mm.default), _matmul))
HANDLERS.update(dict.fromkeys((Tensor.requires_grad_, Tensor.requires_grad.__set__), _forget_recent))  # type: ignore[attr-defined]
