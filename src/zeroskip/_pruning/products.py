"""Turns the many ways to multiply by a weight into the two that are fitted: `F.linear(x, w)` and `x @ w`."""

import re
from collections.abc import Callable
from itertools import zip_longest
from numbers import Integral
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from zeroskip._pruning.stage import Stage

_EQUATION = re.compile(r"([a-z]*(?:\.\.\.)?[a-z]*),([a-z]{2,})->([a-z.]*)")


class Weights(NamedTuple):
    """Knows a layer's weight again after the model has transposed it, or has taken an expert from it."""

    stage: Stage
    whole: Callable[..., Any]
    """Runs an operation as it is."""
    transposes: WeakTensorKeyDictionary
    """The weight that each is the transpose of."""
    gathers: WeakTensorKeyDictionary
    """The experts and the index behind each tensor that has an expert's weight for every token."""

    def knows(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and (
            self.stage.is_weight(tensor) or tensor in self.transposes or tensor in self.gathers
        )

    def experts(self, tensor: Any) -> list[Tensor] | None:
        if not self.knows(tensor) or tensor.ndim != 3:
            return None
        source = self.transposes.get(tensor, tensor)
        slices = self.stage.slices.get(id(source))
        return [each if source is tensor else each.mT for each in slices] if slices else None

    def times(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight`. A transpose may be older than the fit, so the weight itself takes its place."""
        if (experts := self.experts(weight)) is not None:
            inputs = x.expand(*x.shape[:-3], len(experts), *x.shape[-2:]).unbind(-3)
            return torch.stack(list(map(self.times, inputs, experts)), -3)
        if (source := self.transposes.get(weight, weight)) in self.gathers:
            parts, index = self.gathers[source]
            index = index.to(x.device).expand(torch.broadcast_shapes(index.shape, x.shape[:-2]))
            x, y = x.expand(*index.shape, *x.shape[-2:]), None
            for each in index.unique().tolist():
                part = self.times(x[index == each], parts[each] if source is weight else parts[each].mT)
                y = part.new_zeros(*index.shape, *part.shape[-2:]) if y is None else y
                y[index == each] = part
            return cast(Tensor, y)
        if weight in self.transposes:
            return self.whole(F.linear, x, self.transposes[weight])
        return self.whole(torch.matmul, x, weight)

    def transpose(self, function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self.whole(function, input, *args, **kwargs)
        if self.knows(input):
            probe = torch.empty([*range(2, 2 + input.ndim)], device="meta")
            is_swap = self.whole(function, probe, *args, **kwargs).shape == probe.mT.shape
            if is_swap and input in self.transposes:
                return self.transposes[input]
            if is_swap:
                self.transposes[result] = input
        return result


def _index(weights: Weights, function: Any, tensor: Tensor, index: Any) -> Any:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_number = isinstance(first, Integral) and not isinstance(first, bool)
    are_numbers = isinstance(first, Tensor) and first.dtype in (torch.int32, torch.int64) and first.numel()
    is_all = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in rest)
    experts = weights.experts(tensor) if (is_number or are_numbers) and is_all else None
    if experts and (is_number or not first.ndim):
        return experts[int(first)]
    result = weights.whole(function, tensor, index)
    if experts:
        weights.gathers[result] = experts, first % len(experts)
    return result


def _unbind(weights: Weights, function: Any, input: Tensor, dim: int = 0) -> Any:
    return tuple((dim == 0 and weights.experts(input)) or weights.whole(function, input, dim))


def _matmul(weights: Weights, function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs and all(isinstance(each, Tensor) for each in args):
        left, right = args
        if weights.knows(right) and left.ndim >= right.ndim - 1:
            return weights.times(left, right)
        if weights.knows(left) and right.ndim > 1:
            return weights.times(right.mT, left.mT).mT.contiguous()
    return weights.whole(function, *args, **kwargs)


def _biased(weights: Weights, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`addmm` and `baddbmm`. With a matrix as it is stored the first is fitted whole, bias and all."""
    weight = args[2] if len(args) == 3 and not kwargs else None
    if (
        weight is not None
        and weights.knows(weight)
        and (weight.ndim == 3 or not weights.stage.is_weight(weight))
    ):
        return (product := weights.times(args[1], weight)) + args[0].to(product.dtype)
    return weights.whole(function, *args, **kwargs)


def _linear(weights: Weights, function: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    slices = weights.stage.slices
    if id(weight) in slices and (bias is None or id(bias) in slices):  # Attention's q, k and v.
        parts = zip_longest(slices[id(weight)], slices.get(id(bias), ()))
        return torch.cat([weights.whole(function, input, *part) for part in parts], -1)
    if not weights.knows(weight) or weights.stage.is_weight(weight):
        return weights.whole(function, input, weight, bias)
    product = weights.times(input, weight.mT)
    return product if bias is None else product + bias.to(product.dtype)


def _einsum(weights: Weights, function: Any, *args: Any) -> Any:
    """Where it multiplies one input by a weight along one axis, or does so for each expert."""
    if len(args) != 3 or not isinstance(args[0], str) or not any(map(weights.knows, args[1:])):
        return weights.whole(function, *args)
    equation, x, weight = args[0].replace(" ", ""), *args[1:]
    if not weights.knows(weight):
        equation, x, weight = re.sub(r"(.*),(.*)->", r"\2,\1->", equation), weight, x
    if not (found := _EQUATION.fullmatch(equation)):
        return weights.whole(function, *args)
    given, own, wanted = found.groups()
    lead, inner, outer = own[:-2], own[-2], own[-1]
    if outer in given:
        inner, outer, weight = outer, inner, weight.mT
    if outer in given or inner not in given or inner in wanted or len(set(own)) < len(own):
        return weights.whole(function, *args)
    rest = "".join(each for each in given if each not in own)
    x = weights.whole(function, f"{given}->{''.join(each for each in lead if each in given)}{rest}{inner}", x)
    x = x[tuple(slice(None) if each in given else None for each in lead)]
    tokens = x.shape[len(lead) : -1]
    y = weights.times(x.reshape(*x.shape[: len(lead)], tokens.numel(), x.shape[-1]), weight)
    y = y.reshape(*y.shape[:-2], *tokens, y.shape[-1])
    return weights.whole(function, f"{lead}{rest}{outer}->{wanted}", y).contiguous()


def _by_name(lowering: Any, *names: str) -> dict[Any, Callable[..., Any]]:
    return {getattr(owner, name): lowering for owner in (torch, Tensor) for name in names}


PRODUCTS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _index,
    F.linear: _linear,
    torch.einsum: _einsum,
    **dict.fromkeys((Tensor.T.__get__, Tensor.mT.__get__), Weights.transpose),  # type: ignore[attr-defined]
    **_by_name(Weights.transpose, "t", "transpose", "permute"),
    **_by_name(_unbind, "unbind"),
    **_by_name(_matmul, "matmul", "mm", "bmm"),
    **_by_name(_biased, "addmm", "baddbmm"),
}
