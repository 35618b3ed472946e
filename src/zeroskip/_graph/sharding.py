"""One rank's share of a packed Linear, for tensor parallelism."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import QuantizedWeight, in_form
from zeroskip._formats.parameters import pack_layer, packed_weight, why_unpackable
from zeroskip._model.layers import Layer, layer_kind
from zeroskip._model.quantized import quantization_of
from zeroskip._model.rounding import Quantization
from zeroskip._ops.dispatch import NO_BACKWARD


class RowShard(nn.Module):
    """Computes some of the output features."""

    places: Tensor | None
    """Where each output feature lies among the gathered ones, unless they are in order."""

    def __init__(self, local: nn.Module, group: Any, gather: bool, places: Tensor | None) -> None:
        super().__init__()
        self.local, self.group, self.gather = local, group, gather
        self.register_buffer("places", places, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.local(_without_gradient(x))
        if not self.gather:
            return y
        parts = [torch.empty_like(y) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(parts, y, self.group)
        y = torch.cat(parts, -1)
        return y if self.places is None else y.index_select(-1, self.places)


class ColumnShard(nn.Module):
    """Reads some of the input features. The ranks' results are summed."""

    bias: Tensor | None

    def __init__(self, local: nn.Module, group: Any, start: int, width: int, bias: Tensor | None) -> None:
        super().__init__()
        self.local, self.group, self.start, self.width = local, group, start, width
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] == self.width * dist.get_world_size(self.group):
            x = x.narrow(-1, self.start, self.width)
        y = self.local(_without_gradient(x))
        dist.all_reduce(y, group=self.group)
        return y if self.bias is None else y.add_(self.bias)


@torch.no_grad()
def shard(module: nn.Module, group: Any, dim: int, gather: bool) -> nn.Module:
    kind = layer_kind(module) if isinstance(module, nn.Module) else None
    if kind not in ("linear", "gpt2_conv1d"):
        raise ZeroskipError(f"shard splits a Linear, packed or not, and this is a {type(module).__name__}.")
    layer = Layer("", module, kind)
    base = next(each for each in type(module).__mro__ if each is nn.Linear or each.__name__ == "Conv1D")
    has_own_code = type(module).forward is not vars(base)["forward"]
    if (
        reason := f"{type(module).__name__} has a forward of its own"
        if has_own_code
        else why_unpackable(layer)
    ):
        raise ZeroskipError(f"this layer cannot be split: {reason}.")
    if dim not in (0, 1):
        raise ZeroskipError(
            f"dim is {dim!r}. Use 0 to split the output features, or 1 for the input features."
        )
    if not (dist.is_available() and dist.is_initialized()):
        raise ZeroskipError("shard needs a process group. Call torch.distributed.init_process_group first.")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ZeroskipError("this process is not in the group. Call shard only on the group's own ranks.")
    own = packed_weight(layer)
    packed = in_form(layer.weight, "sparse", quantization_of(layer)) if own is None else own.stored
    weight, bias = packed.to_dense(), layer.bias
    rounding = packed.quantization if isinstance(packed, QuantizedWeight) else None
    if dim == 0 and gather and packed.pattern.kind == "shuffled":
        return _split_by_vectors(weight, bias, packed.parts["rows"].long(), group, rounding)
    if weight.shape[dim] % ranks:
        raise ZeroskipError(
            f"{ranks} ranks do not divide the {weight.shape[dim]} {('output', 'input')[dim]} features."
        )
    size = weight.shape[dim] // ranks
    share = slice(rank * size, (rank + 1) * size)
    if dim == 1:
        rounding = rounding and replace(rounding, input_scales=rounding.input_scales[share])
        local = _linear(weight[:, share], None, rounding)
        return ColumnShard(local, group, rank * size, size, None if bias is None else bias.clone())
    rounding = rounding and replace(rounding, scales=rounding.scales[share])
    return RowShard(
        _linear(weight[share], None if bias is None else bias[share], rounding), group, gather, None
    )


def _split_by_vectors(
    weight: Tensor, bias: Tensor | None, vectors: Tensor, group: Any, rounding: Quantization | None
) -> RowShard:
    """Adjacent rows would cut through every vector, so whole vectors are dealt out, the longest first."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    vectors = F.pad(vectors, (0, 0, 0, -len(vectors) % ranks), value=-1)
    rows = vectors.unflatten(0, (-1, ranks)).transpose(0, 1).flatten(1)
    places = rows.flatten().argsort()[-len(weight) :]
    own = rows[rank]
    rounding = rounding and replace(rounding, scales=rounding.scales[own])
    local = _linear(
        weight[own].masked_fill_(own[:, None] < 0, 0), None if bias is None else bias[own], rounding
    )
    return RowShard(local, group, True, places)


def _linear(weight: Tensor, bias: Tensor | None, rounding: Quantization | None) -> nn.Module:
    local = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    if bias is not None:
        local.bias = nn.Parameter(bias.clone(), requires_grad=False)
    pack_layer(Layer("", local, "linear"), in_form(weight, "sparse", rounding))
    return local


def _without_gradient(x: Tensor) -> Tensor:
    """A collective would drop the gradient silently."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ZeroskipError(f"{NO_BACKWARD} For inference, call it under torch.no_grad().")
    return x
