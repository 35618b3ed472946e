"""Turns the many ways to multiply by a weight into the two that are fitted: `F.linear(x, w)` and `x @ w`."""

import re
from collections.abc import Callable
from itertools import zip_longest
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from zeroskip._pruning.stage import Stage

_EQUATION = re.compile(r"([a-z]*(?:\.\.\.)?[a-z]*),([a-z]{2,3})->([a-z.]*)")


class Weights(NamedTuple):
    """Knows a layer's weight again after the model has transposed it, or has taken an expert from it."""

    stage: Stage
    whole: Callable[..., Any]
    """Runs an operation as it is."""
    transposes: WeakTensorKeyDictionary
    """The weight that each is the transpose of."""

    def knows(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and (self.stage.is_weight(tensor) or tensor in self.transposes)

    def experts(self, tensor: Any) -> list[Tensor] | None:
        if not self.knows(tensor) or tensor.ndim != 3:
            return None
        source = self.transposes.get(tensor, tensor)
        return [each if source is tensor else each.mT for each in self.stage.slices[id(source)]]

    def times(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight`. A transpose may be older than the fit, so the weight itself takes its place."""
        if (experts := self.experts(weight)) is not None:
            inputs = x.expand(*x.shape[:-3], len(experts), *x.shape[-2:]).unbind(-3)
            return torch.stack(list(map(self.times, inputs, experts)), -3)
        if weight in self.transposes:
            return self.whole(F.linear, x, self.transposes[weight])
        return self.whole(torch.matmul, x, weight)

    def transpose(self, function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self.whole(function, input, *args, **kwargs)
        if self.knows(input):
            probe = torch.empty((2, 3, 4)[-input.ndim :], device="meta")
            is_swap = self.whole(function, probe, *args, **kwargs).shape == (2, 4, 3)[-input.ndim :]
            if is_swap and input in self.transposes:
                return self.transposes[input]
            if is_swap:
                self.transposes[result] = input
        return result


def _index(weights: Weights, function: Any, tensor: Tensor, index: Any) -> Any:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_one = (isinstance(first, Integral) and not isinstance(first, bool)) or (
        isinstance(first, Tensor) and not first.ndim and first.dtype != torch.bool
    )
    is_all = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in rest)
    experts = weights.experts(tensor) if is_one and is_all else None
    return weights.whole(function, tensor, index) if experts is None else experts[int(first)]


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
    expert, inner, outer = own[:-2], own[-2], own[-1]
    if outer in given:
        inner, outer, weight = outer, inner, weight.mT
    if outer in given or inner not in given or inner in wanted or len(set(own)) < len(own):
        return weights.whole(function, *args)
    rest = given.replace(inner, "").replace(expert, "")
    has_own_inputs = bool(expert) and expert in given
    x = weights.whole(function, f"{given}->{expert * has_own_inputs}{rest}{inner}", x)
    if (experts := weights.experts(weight)) is None:
        y = weights.times(x, weight)
    else:
        inputs = (x if has_own_inputs else x[None]).expand(len(experts), *x.shape[has_own_inputs:])
        y = torch.stack(list(map(weights.times, inputs.unbind(), experts)))
    return weights.whole(function, f"{expert}{rest}{outer}->{wanted}", y).contiguous()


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
