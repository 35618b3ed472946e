"""Which layers read the same tensor, and which feature maps additions read, from one batch's dataflow."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from zeroskip._model.layers import Layer
from zeroskip._pruning.dataflow import SUMS, Dataflow, ModuleCall, Node
from zeroskip._pruning.stage import Norm, Site


class Branch(NamedTuple):
    """Where a feature map that an addition reads can be rounded by a hook."""

    path: str
    side: Literal["input", "output"]


def readers(flow: Dataflow, layers: Collection[Layer]) -> dict[Layer, list[Layer]]:
    """For each layer, all that must round their input as it does, itself included. Parts go together."""
    groups = {layer: [layer] for layer in layers}
    first: dict[object, Layer] = {}
    for layer in layers:
        axis = layer.is_conv, layer.weight.shape[1] * layer.groups
        for key in (layer.name, *((call.reads.original, axis) for call in flow.calls.get(layer, ()))):
            if (other := groups[first.setdefault(key, layer)]) is not groups[layer]:
                other += groups[layer]
                groups |= dict.fromkeys(other, other)
    return groups


def shortcuts(flow: Dataflow, layers: Collection[Layer]) -> dict[Site, list[Branch]]:
    """By the conv that reads the map too, or by the last site of the branch that makes it."""
    convs = {x for x in layers if x.kind == "conv2d" and flow.runs_once(x)}
    found: dict[Site, list[Branch]] = defaultdict(list)
    for conv in (each for each in layers if each in convs):
        (call,) = flow.calls[conv]
        source = call.reads
        for addition in _additions(source, convs):
            blocks = [
                x for x in flow.module_calls if x.input is source and x.holds(call) and x.holds(addition)
            ]
            if blocks and not any(Branch(blocks[0].path, "input") in each for each in found.values()):
                found[conv].append(Branch(blocks[0].path, "input"))
        end = flow.calls[norm][0] if (norm := flow.tail(conv).norm) else call
        if end.site is not None and (branch := _downsample(flow, end, convs)):
            found[end.site].append(Branch(branch.path, "output"))
    return dict(found)


def _additions(source: Node, convs: Collection[Layer]) -> Iterator[Node]:
    """Those that add it to the output of one of `convs`. Any other would only pay for a pass that rounds."""
    for user in source.users:
        is_sum = user and user.name in SUMS and len(user.inputs) == 2
        if user and is_sum and len(user.shape) == 4 and user.shape == source.shape:
            other = (other := user.inputs[user.inputs[0] is source]) and other.original
            if other and isinstance(other.site, Norm):
                other = other.inputs[0]
            if other and other.site in convs:
                yield user


def _downsample(flow: Dataflow, end: Node, convs: Collection[Layer]) -> ModuleCall | None:
    """The module that ends in `end`, if that is only added, and to a longer branch."""
    if len(end.users) != 1 or (addition := next(_additions(end, convs), None)) is None:
        return None
    other = addition.inputs[addition.inputs[0] is end]
    if other is None or other.depth <= end.depth:
        return None
    if isinstance(end.site, Norm) and not flow.runs_once(end.site):
        return None
    branches = [x for x in flow.module_calls if x.output is end and x.holds(end)]
    return branches[-1] if branches else None
