"""BatchNorm in eval mode. It is a float32 scale and shift, and is never folded into a weight."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._kernels.batch_norm import VECTORS, prepare_terms
from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Layout, Strided, strides_for
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._ops.conversion import to_layout
from zeroskip._ops.library import register
from zeroskip._ops.operation import activate
from zeroskip._runtime.memory import ValueSnapshot, tensor_maker
from zeroskip._runtime.subclass import is_traced

_MOST_PLANS = 256
_plans: dict[Any, Any] = {}


def norm_terms(vectors: Sequence[Any], epsilons: Sequence[float]) -> Sequence[Tensor]:
    """Each norm's scale, and then each one's shift. `vectors` holds five for each, as the kernel has them."""
    if is_traced(vectors[0]):
        return _split(torch.ops.zeroskip.norm_terms(list(vectors), list(epsilons)), vectors)
    if not vectors[0].is_cpu:
        return _split(_terms(list(vectors), list(epsilons)), vectors)
    # Comparing the values takes a CPU far less time than computing and splitting the terms.
    present = [each for each in vectors if each is not None]
    key = *epsilons, *map(id, vectors)
    known = _plans.get(key)
    if known is None or not known[0].holds_for(present):
        with torch.inference_mode(False), torch.no_grad():
            terms = _split(_terms(list(vectors), list(epsilons)), vectors)
        if all(type(each) in (Tensor, nn.Parameter) for each in present):  # A subclass may have no memory.
            _remember(key, (ValueSnapshot(present), terms))
        return terms
    return known[1]


def _split(terms: Tensor, vectors: Sequence[Any]) -> Sequence[Tensor]:
    return terms.split([each.shape[0] for each in vectors[::VECTORS]] * 2)


def _remember(key: Any, value: Any) -> Any:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = value
    return value


def _terms(vectors: list[Any], epsilons: list[float]) -> Tensor:
    if vectors[0].is_cuda:
        key = (
            *[None if v is None else (v.data_ptr(), v.dtype, v.shape, v.stride()) for v in vectors],
            *epsilons,
        )
        if (plan := _plans.get(key)) is None:
            plan = _remember(key, (prepare_terms(vectors, epsilons), _fake_terms(vectors).shape))
        if plan[0] is not None:
            plan[0](terms := vectors[0].new_empty(plan[1], dtype=torch.float32))
            return terms
    return _terms_in_torch(vectors, epsilons)


def _terms_in_torch(vectors: list[Any], epsilons: list[float]) -> Tensor:
    means = vectors[::VECTORS]

    def joined(place: int, absent: Callable[[Tensor], Tensor] = torch.zeros_like) -> Tensor:
        own = vectors[place::VECTORS]
        if all(each is None for each in own):
            return absent(means[0][:1])
        return torch.cat(
            [absent(mean) if each is None else each for mean, each in zip(means, own, strict=True)]
        )

    epsilon: Any = epsilons[0]
    if len(set(epsilons)) > 1:
        epsilon = torch.cat(
            [m.new_full(m.shape, e, dtype=torch.float32) for m, e in zip(means, epsilons, strict=True)]
        )
    scale = (joined(1).float() + epsilon).rsqrt() * joined(2, torch.ones_like)
    return torch.cat([scale, (joined(4).float() - joined(0)) * scale + joined(3)])


def _fake_terms(vectors: list[Any], *_: Any) -> Tensor:
    return vectors[0].new_empty(2 * sum(each.shape[0] for each in vectors[::VECTORS]), dtype=torch.float32)


def scale_and_shift(
    x: Tensor, scale: Tensor, shift: Tensor, activation: str | None, layout: Layout
) -> Tensor:
    """A norm and an activation as one pass over a map."""
    if is_traced(x) or x.is_neg() or not x.numel():
        y = activate(x * scale[:, None, None] + shift[:, None, None], activation).to(x.dtype)
        return to_layout(y, layout, is_linear=False)
    aligned = x.data_ptr() % 16 == 0
    new_output, step = _prepare(x.shape, x.stride(), aligned, x.dtype, x.device, activation, layout)
    y = new_output()
    step(x, Epilogue(scale, shift), y)
    return y


@lru_cache(maxsize=1024)
def _prepare(
    shape: torch.Size,
    strides: tuple[int, ...],
    aligned: bool,
    dtype: torch.dtype,
    device: torch.device,
    activation: str | None,
    layout: Layout,
) -> tuple[Callable[[], Tensor], Step]:
    wanted = strides_for(shape, layout, is_linear=False)
    x, y = Strided.of(shape, strides, aligned), Strided.of(shape, wanted)
    problem = Problem(x, y, dtype, device, has_scale=True, bias_dtype=torch.float32, activation=activation)
    return tensor_maker(shape, wanted, dtype, device), prepare_epilogue(problem)


register("norm_terms(Tensor?[] vectors, float[] epsilons) -> Tensor", _terms, _fake_terms)
