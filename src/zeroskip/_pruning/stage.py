"""A model as the pruner sees it: its layers, in the parts that are fitted, and their operations."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._model.batches import Forward, batch_arguments, map_tensors, model_dtype, move
from zeroskip._model.layers import Layer, find_layers
from zeroskip._pruning.blocks import transformer_blocks
from zeroskip._runtime.subclass import version_of

# The place and the name of the weight among the arguments, and whether it has its inputs first.
_PRODUCTS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), (1, "weight", False)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), (1, "weight", True)),
    "addmm": (2, "mat2", True),
    "matmul": (1, "other", True),
}
_MOST_FETCHED_BYTES = 6 * 2**30


@dataclass(frozen=True, eq=False)
class Norm:
    """A BatchNorm that keeps running statistics."""

    name: str
    module: nn.modules.batchnorm._BatchNorm
    mean: Tensor
    variance: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    """A transformer's block. As a site it is the place where the block returns."""

    name: str
    module: nn.Module


Site = Layer | Norm | Block


@dataclass(eq=False)
class Operation:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None
    inference: bool = False
    site: Site | None = None
    """The layer or BatchNorm that this operation computes, or the block that it ends."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def is_conv(self) -> bool:
        return self.name.startswith("conv")

    @property
    def input(self) -> Tensor:
        return self.argument(1, "mat1") if self.name == "addmm" else self.argument(0, "input")

    @input.setter
    def input(self, x: Tensor) -> None:
        position, keyword = (1, "mat1") if self.name == "addmm" else (0, "input")
        if position < len(self.args):
            self.args = (*self.args[:position], x, *self.args[position + 1 :])
        else:
            self.kwargs = self.kwargs | {keyword: x}

    @property
    def bias(self) -> Tensor | None:
        return self.argument(0, "input") if self.name == "addmm" else self.argument(2, "bias")

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


class _Part(nn.Module):
    """Views of one expert's weight, or of q, k or v in a joint projection."""

    def __init__(self, weight: Any, bias: Any) -> None:
        super().__init__()
        self._parameters.update(weight=weight, bias=bias)


class Stage:
    """A model, the way that it is fed, and the device that computes it."""

    def __init__(
        self, model: nn.Module, forward: Forward | None, device: torch.device, excluded: Collection[str] = ()
    ) -> None:
        """The norms among the `excluded` modules are no sites."""
        self.model, self.forward, self.device, self.dtype = model, forward, device, model_dtype(model)
        self.tensors = {id(t): t for t in itertools.chain(model.parameters(), model.buffers())}
        self.slices: dict[int, Sequence[Tensor]] = {}
        """By the id of a tensor that is fitted in parts."""
        self.layers: list[Layer] = []
        """Parts have the name of the whole."""
        self.ranks: dict[Site, tuple[float, ...]] = {}
        """Where batches have parted ways, the lowest goes first: experts, and then the earliest defined."""
        self.crossed: set[Layer] = set()
        """Those that were seen multiplied as the transpose of what they are taken for."""
        places = {module: place for place, module in enumerate(model.modules())}
        for whole in find_layers(model):
            self.layers += (parts := self._parts(whole))
            is_late = whole.kind != "experts"
            self.ranks |= {part: (is_late, places[whole.module], i) for i, part in enumerate(parts)}
        self._sites: dict[int, Site] = {id(x.parameter): x for x in self.layers if x.is_plain}
        for name, module in model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and name not in excluded:
                mean, variance = module.running_mean, module.running_var
                if mean is not None and variance is not None:
                    self._sites[id(mean)] = norm = Norm(name, module, mean, variance)
                    self.ranks[norm] = True, places[module], 0
        self._versions = {id(buffer): version_of(buffer) for buffer in model.buffers()}
        blocks = set(transformer_blocks(model))
        self.blocks = [Block(name, module) for name, module in model.named_modules() if module in blocks]
        self.ranks |= {
            x: (True, max(map(places.__getitem__, x.module.modules())), math.inf) for x in self.blocks
        }
        self._fetched: dict[int, tuple[Tensor, Tensor]] = {}

    def fetch(self, tensor: Tensor) -> Tensor:
        """A tensor of the model, or its new value, on the device. The latest stay for the next batch."""
        if tensor.device == self.device or id(tensor) in self._versions:
            return tensor.detach().to(self.device)
        if (entry := self._fetched.pop(id(tensor), None)) is None:
            room = self._fetched_bytes - tensor.nbytes
            while self._fetched and sum(copy.nbytes for _, copy in self._fetched.values()) > room:
                del self._fetched[next(iter(self._fetched))]
            entry = tensor, tensor.detach().to(self.device)
        self._fetched[id(tensor)] = entry
        return entry[1].detach()

    @cached_property
    def _fetched_bytes(self) -> int:
        """Room for a block's old and new weights, or for an embedding and the layer after it."""
        blocks = (2 * sum(x.nbytes for x in block.module.parameters()) for block in self.blocks)
        largest = max([*blocks, *(x.nbytes for x in self.model.parameters())], default=0)
        return min(largest + 2**28, _MOST_FETCHED_BYTES)

    def is_state(self, tensor: Tensor) -> bool:
        """Whether it is a buffer that a run has been seen to change."""
        return id(tensor) in self._versions and self._versions[id(tensor)] != version_of(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether it is a layer's matrix, or those of a mixture's experts."""
        if id(tensor) in self.slices:
            return tensor.ndim == 3
        return id(tensor) in self._sites and tensor.ndim == 2

    def site_of(self, operation: Operation) -> Site | None:
        """By the weight, not by the module: some models call F.linear on a layer's weight themselves."""
        if operation.name == "batch_norm":
            is_eval = operation.function is F.batch_norm and not operation.argument(5, "training")
            return self._sites.get(id(operation.argument(1, "running_mean"))) if is_eval else None
        if operation.name not in _PRODUCTS:
            return None
        position, keyword, is_transposed = _PRODUCTS[operation.name]
        site = self._sites.get(id(operation.argument(position, keyword)))
        if not isinstance(site, Layer) or site.is_conv != operation.is_conv:
            return None
        if site.is_transposed != is_transposed:
            self.crossed.add(site)
            return None
        return site

    def call(self, model: nn.Module, batch: Any) -> Any:
        """Feeds copies, since a model may write to its input."""
        if self.forward is not None:
            return self.forward(model, map_tensors(move(batch, self.device), Tensor.clone))
        args, kwargs = map_tensors(move(batch_arguments(batch), self.device, self.dtype), Tensor.clone)
        return model(*args, **kwargs)

    def _parts(self, layer: Layer) -> list[Layer]:
        if not layer.is_plain or not (layer.kind == "experts" or layer.attribute == "in_proj_weight"):
            return [layer]
        weight = layer.parameter.detach()
        weights = self._add_slices(
            layer.parameter, weight.unbind() if layer.kind == "experts" else weight.chunk(3)
        )
        bias = layer.module._parameters.get("in_proj_bias")
        biases = [] if bias is None else self._add_slices(bias, bias.detach().chunk(3))
        parts = itertools.starmap(_Part, itertools.zip_longest(weights, biases))
        return [Layer(layer.name, part, "gpt2_conv1d" if layer.is_transposed else "linear") for part in parts]

    def _add_slices(self, whole: Tensor, slices: Sequence[Tensor]) -> Sequence[Tensor]:
        self.slices[id(whole)] = slices
        self.tensors |= {id(each): each for each in slices}
        return slices
