"""Records one run of a function as a graph like Dynamo's. That is many times quicker, but has no guards."""

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from zeroskip._runtime.subclass import is_any_autocast_enabled, tree_leaves, version_of

_METADATA = {
    *("__len__", "__hash__", "size", "dim", "ndimension", "numel", "stride", "storage_offset"),
    *("element_size", "get_device", "is_complex", "is_contiguous", "is_floating_point"),
}
_CONVERSIONS = {"to", "type", "type_as", "float", "contiguous"}
_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
# An operator's function may bear another name than its own, as that of `**` does.
_METHODS = {each: name for name in dir(Tensor) if callable(each := getattr(Tensor, name, None))}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotRecordable(Exception):
    """Another run could do something else. The message says why."""


def record(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], state: Iterable[Tensor], *, checks_ops: bool
) -> tuple[fx.Graph, list[Tensor]]:
    """The graph takes the inputs, and then those of the tensors in `state` that are returned with it.

    `checks_ops` also looks inside each call for random numbers and shapes that depend on values.
    """
    recorder = _Recorder(inputs, state, checks_ops)
    with recorder:
        output = function(*inputs)
    recorder.graph.output(recorder.node_of(output))
    if any(version_of(tensor) != version for tensor, version in recorder.used):
        raise NotRecordable("it changes its own tensors as it runs")
    return recorder.graph, [tensor for tensor, _ in recorder.used]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], state: Iterable[Tensor], checks_ops: bool) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.used: list[tuple[Tensor, int]] = []
        self._state, self._checks_ops = set(map(id, state)), checks_ops
        self._nodes, self._fakes = WeakIdKeyDictionary(), FakeTensorMode()
        self._memories: dict[StorageWeakRef, Any] = {}
        for place, tensor in enumerate(inputs):
            self._last_input = self.graph.placeholder(f"input_{place}")
            self._note(self._last_input, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, leaves = kwargs or {}, getattr(func, "__name__", ""), list[Any]()
        if name in _METADATA:
            return func(*args, **kwargs)
        fx.node.map_aggregate(() if name == "__get__" else (args, kwargs), leaves.append)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        is_checked = self._checks_ops and tensors and all(map(_is_plain, tensors))
        is_ours = getattr(func, "reads_any_strides", False)
        with _WithoutValues() if is_checked and not is_ours else nullcontext():
            result = func(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        if not (any(isinstance(each, Tensor) for each in parts) or name == "__setitem__"):
            if tensors:
                raise NotRecordable(f"its Python depends on a tensor's values, through {name}")
            return result
        if name in _CONVERSIONS and result is args[0]:
            return result
        if is_any_autocast_enabled():
            raise NotRecordable("it turns autocast on")
        self._note(self._call(func, name, *fx.node.map_aggregate((args, kwargs), self.node_of)), result)
        return result

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.item() if isinstance(value, np.generic) else value
        if (node := self._nodes.get(value)) is not None:
            return node
        if id(value) not in self._state:
            raise NotRecordable("it reads a tensor that is neither a parameter nor a buffer")
        with self.graph.inserting_after(self._last_input):
            node = self._nodes[value] = self._last_input = self.graph.placeholder(f"state_{len(self.used)}")
        node.meta = {"example_value": value, "tensor_dict": {"_dynamo_static_input_type": "unguarded"}}
        self.used.append((value, version_of(value)))
        return node

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> fx.Node:
        if name == "__get__":
            return self.graph.call_function(getattr, (args[0], func.__self__.__name__))
        if name not in _OPERATORS and func in _METHODS:
            return self.graph.call_method(_METHODS[func], args, kwargs)
        return self.graph.call_function(_OPERATORS.get(name, func), args, kwargs)

    def _note(self, node: fx.Node, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._nodes[value] = node
            value = self._stand_in(value) if _is_plain(value) else value
        elif isinstance(value, tuple | list):
            items = (self.graph.call_function(operator.getitem, (node, i)) for i in range(len(value)))
            value = tuple(map(self._note, items, value))
        node.meta["example_value"] = value
        return value

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """It holds no memory, but shares what the tensor shares."""
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(key := StorageWeakRef(storage))) is None:
            memory = self._memories[key] = torch.UntypedStorage(storage.nbytes(), device="meta")
        empty = torch.empty(0, dtype=tensor.dtype, device="meta")
        empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        return FakeTensor(self._fakes, empty, tensor.device)


class _WithoutValues(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_values = not _READS_VALUES.isdisjoint(op.tags)
        if op is torch.ops.aten.index.Tensor:
            reads_values = any(x is not None and x.dtype.itemsize == 1 for x in tree_leaves(args[1]))
        if reads_values:
            raise NotRecordable(f"a shape depends on a tensor's values, through {op}")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotRecordable("it draws random numbers, as dropout does until eval() is called")
        return op(*args, **kwargs or {})


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)
