"""Finds a model's blocks by its structure, and for each the teacher's block that it should imitate."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from zeroskip._model.layers import EXPERTS, layer_kind
from zeroskip._runtime.wrappers import inside_wrappers

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)
_OF_CNNS = (nn.Conv2d, nn.modules.batchnorm._BatchNorm)


@dataclass(frozen=True)
class BlockPair:
    student: nn.Module
    teacher: nn.Module
    has_conv: bool
    """Then its output's channels are taken to be axis 1, and otherwise the last."""


def pair_blocks(student: nn.Module, teacher: nn.Module) -> list[BlockPair]:
    """A block is a unit that a model repeats or lists, such as a transformer's layer or a ResNet's.

    A layer outside any block counts as one, with the norm that follows it. The head is left out: the layers
    after the last block, or the last of a model that has only layers.
    """
    pairs = list(_pairs(inside_wrappers(student), inside_wrappers(teacher)))
    ends = [index + 1 for index, pair in enumerate(pairs) if _is_block(pair.teacher)]
    return pairs[: max(ends, default=-1)]


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that have no 2-D conv and no BatchNorm."""
    blocks = (pair.teacher for pair in pair_blocks(model, model) if _is_block(pair.teacher))
    return [x for x in blocks if not any(isinstance(each, _OF_CNNS) for each in x.modules())]


def _pairs(student: nn.Module, teacher: nn.Module) -> Iterator[BlockPair]:
    kinds = [_kind(each) for each in _parts(teacher).values()]
    for own, taught in _matches(student, teacher):
        has_conv = any(hasattr(each, "out_channels") for each in taught.modules())
        is_repeated = kinds.count(_kind(taught)) > 1 and not isinstance(taught, _CONTAINERS)
        is_listed = is_repeated or isinstance(teacher, _CONTAINERS)
        if layer_kind(taught):
            yield BlockPair(_end_of(own, student), _end_of(taught, teacher), has_conv)
        elif is_listed and not isinstance(taught, nn.ModuleList | nn.ModuleDict) and not _is_stage(taught):
            yield BlockPair(own, taught, has_conv)
        else:
            yield from _pairs(own, taught)


def _matches(student: nn.Module, teacher: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """By name. In a list, the student's parts of each kind are spread over the teacher's, last to last."""
    ours, theirs = _parts(student), _parts(teacher)
    if not (isinstance(student, _CONTAINERS) and isinstance(teacher, _CONTAINERS)):
        yield from ((ours[name], each) for name, each in theirs.items() if name in ours)
        return
    seen: dict[object, int] = defaultdict(int)
    for own in ours.values():
        kind = _kind(own)
        seen[kind] += 1
        if alike := [each for each in theirs.values() if _kind(each) is kind]:
            count = sum(_kind(each) is kind for each in ours.values())
            yield own, alike[math.ceil(seen[kind] * len(alike) / count) - 1]


def _parts(module: nn.Module) -> dict[str, nn.Module]:
    """The children that have layers. Experts are left out: two models send them different tokens."""
    return {
        name: inside_wrappers(child)
        for name, child in module.named_children()
        if any(map(layer_kind, child.modules())) and not EXPERTS.search(name)
    }


def _is_block(module: nn.Module) -> bool:
    return not layer_kind(module) and bool(_parts(module))


def _is_stage(module: nn.Module) -> bool:
    """Whether it holds a list of like blocks."""
    lists = (list(_parts(each).values()) for each in module.modules() if isinstance(each, _CONTAINERS))
    return any(len(x) > 1 and len(set(map(_kind, x))) == 1 and _is_block(x[0]) for x in lists)


def _kind(module: nn.Module) -> object:
    """Not its class, which `fully_shard` and parametrizations replace."""
    return type(module).forward


def _end_of(layer: nn.Module, parent: nn.Module) -> nn.Module:
    """The norm that follows the layer, or else the layer."""
    children = pairwise(map(inside_wrappers, parent.children()))
    return next((after for each, after in children if each is layer and isinstance(after, _NORMS)), layer)
