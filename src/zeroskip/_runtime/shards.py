"""Where this rank keeps each of a model's parameters: whole, as a DTensor, or in FSDP1's flat buffers."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError

Slot = tuple[nn.Module, str]
"""A parameter's place in a model, which outlasts the Parameter."""


@dataclass(frozen=True)
class Sharding:
    """How the ranks share a tensor. In this base class each has all of it."""

    shape: torch.Size
    groups: tuple[Any, ...] = ()
    device: str = "cpu"
    """Where the groups' collectives run."""

    def gather(self, local: Tensor) -> Tensor:
        """The whole of a tensor that is sharded so. Every rank must call it."""
        return local

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part."""
        return whole


@dataclass(frozen=True)
class _MeshSharding(Sharding):
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    def gather(self, local: Tensor) -> Tensor:
        strides = torch.empty(self.shape, device="meta").stride()
        spread = _dtensors().DTensor.from_local(
            local.contiguous(), self.mesh, self.placements, shape=self.shape, stride=strides
        )
        return spread.full_tensor()

    def cut(self, whole: Tensor) -> Tensor:
        spread = _dtensors().distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None)
        return spread.to_local().clone()


@dataclass(frozen=True)
class _FlatSharding(Sharding):
    start: int = 0
    size: int = 0

    def gather(self, local: Tensor) -> Tensor:
        dtype = torch.uint8 if local.dtype == torch.bool else local.dtype
        whole = torch.zeros(self.shape.numel(), dtype=dtype, device=self.device)
        whole.narrow(0, self.start, self.size).copy_(local)
        for group in self.groups:
            dist.all_reduce(whole, group=group)
        return whole.view(self.shape).to(local.dtype)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.flatten().narrow(0, self.start, self.size).clone()


@dataclass
class Shard:
    """This rank's part of one parameter."""

    parameter: Tensor
    """What an optimizer is given. Under FSDP1 it may hold many parameters."""
    sharding: Sharding
    values: Tensor
    """Writing to it changes the parameter."""
    gradient: Tensor | None
    slots: list[Slot] = field(default_factory=list)
    """Several, if it is tied."""

    @property
    def is_whole(self) -> bool:
        return type(self.sharding) is Sharding


def is_fsdp1(module: object) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(type(module), fsdp.FullyShardedDataParallel)


class ShardFinder:
    """Lists a model's parameters as they are now, also if it has been sharded since the last time."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._wrappers: list[Any] = []

    def find(self) -> list[Shard]:
        modules = list(self._model.modules())
        sharded = dict(pair for module in modules for pair in _fsdp2_parameters(module))
        shards: dict[int, Shard] = {}
        flattened = set()
        for module in modules:
            for name, own in module._parameters.items():
                if (parameter := sharded.get((module, name), own)) is None:
                    continue
                if hasattr(parameter, "_fsdp_flattened"):
                    flattened.add(id(parameter))
                elif not (nn.parameter.is_lazy(parameter) or parameter.is_meta):
                    shards.setdefault(id(parameter), _shard(parameter)).slots.append((module, name))
        return [*shards.values(), *(self._flat_shards(modules, flattened) if flattened else ())]

    def _flat_shards(self, modules: list[nn.Module], parameters: set[int]) -> list[Shard]:
        places = {module: place for place, module in enumerate(modules)}
        for attempt in range(3):
            if attempt:
                # Nothing leads from a module to the wrapper around it, so the last resort is a search.
                candidates = modules if attempt == 1 else gc.get_objects()
                self._wrappers = [each for each in candidates if is_fsdp1(each)]
            handles = filter(None, (vars(wrapper).get("_handle") for wrapper in self._wrappers))
            shards = [each for handle in handles for each in _unflatten(handle) if each.slots[0][0] in places]
            if parameters <= {id(shard.parameter) for shard in shards}:
                # Ranks must gather in the same order.
                return sorted(shards, key=lambda each: (places[each.slots[0][0]], each.slots[0][1]))
        raise ZeroskipError("FSDP has sharded the model, but its wrapper is out of reach. Pass the wrapper.")


def _dtensors() -> Any:
    """Slow to import, and no DTensor exists before someone has."""
    return sys.modules.get("torch.distributed.tensor")


def _shard(parameter: Any) -> Shard:
    if _dtensors() is None or not isinstance(parameter, _dtensors().DTensor):
        return Shard(parameter, Sharding(parameter.shape), parameter, parameter.grad)
    mesh, gradient = parameter.device_mesh, parameter.grad
    groups = tuple(mesh.get_all_groups())
    sharding = _MeshSharding(parameter.shape, groups, mesh.device_type, mesh, parameter.placements)
    return Shard(parameter, sharding, parameter._local_tensor, getattr(gradient, "_local_tensor", None))


def _fsdp2_parameters(module: Any) -> Iterator[tuple[Slot, Tensor]]:
    """Between a forward and its backward pass the module itself may hold a gathered copy."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
        for each in (each for group in groups if group is not None for each in group.fsdp_params):
            info = each._module_info
            owners = [info.module, *info.shared_modules]
            for slot in zip(owners, [info.param_name, *info.shared_param_names], strict=True):
                yield slot, each.sharded_param


def _unflatten(handle: Any) -> Iterator[Shard]:
    flat = handle.flat_param
    groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
    values = getattr(flat, "_local_shard", flat.data)
    for index, (info, place) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        offset, size = place.offset_in_shard or 0, place.numel_in_shard or 0
        start = place.intra_param_start_idx or 0
        parameter = flat if flat._params is None else flat._params[index]
        gradient = None if parameter.grad is None else parameter.grad.view(-1)
        if gradient is not None and parameter is flat:
            gradient = gradient.narrow(0, offset, size)
        slots = [(info.module, info.param_name)]
        tied = (
            each for each in flat._shared_param_infos if (each.prim_module, each.prim_param_name) in slots
        )
        slots += [(each.module, each.param_name) for each in tied]
        sharding = _FlatSharding(flat._shapes[index], groups, handle.device.type, start, size)
        yield Shard(parameter, sharding, values.narrow(0, offset, size), gradient, slots)
