"""The private parts of PyTorch that a tensor subclass and its ops need. None of them imports the compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["DispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])

_core: Any = torch._C
make_wrapper = Tensor._make_wrapper_subclass
without_overrides = _core.DisableTorchFunctionSubclass
is_any_autocast_enabled = _core._is_any_autocast_enabled
is_jit_tracing = _core._is_tracing
is_inside_vmap = _core._are_functorch_transforms_active


def is_traced(x: Tensor) -> bool:
    """Whether PyTorch has to see a call on x. A tracer would miss a launch, and a fake has no memory."""
    return is_compiling() or type(x) is not Tensor or is_jit_tracing()


def is_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or a hook on all modules has to see each call that a model makes."""
    hooks = torch.nn.modules.module
    has_hooks = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    has_hooks = has_hooks or hooks._global_backward_hooks or hooks._global_backward_pre_hooks
    return bool(
        has_hooks
        or is_forward_ad()
        or is_compiling()
        or is_jit_tracing()
        or _core._len_torch_dispatch_stack()
    )


@contextmanager
def on_this_thread(mode: DispatchMode) -> Iterator[None]:
    """`with mode` also sets flags of the whole process, which two threads at once would leave set."""
    _core._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _core._pop_torch_dispatch_stack(None)


def version_of(tensor: Tensor) -> int:
    """Counts changes in place. PyTorch keeps no count for a tensor made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def likeness_check(*tensors: Tensor) -> Callable[..., bool]:
    """Tells in one native call whether tensors have these types, shapes and strides, in the same modes."""
    return _core._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check


def is_written_in_place(op: Any) -> bool:
    """Whether a registered op changes any of its arguments."""
    return bool(op._schema.is_mutable)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """What a registered op changes in place."""
    for place, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def never_traced(function: Function) -> Function:
    """Where compiled code falls back to Python, keeps the compiler out of it and of all that it calls."""
    frames = _core._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: Function) -> Function:
    """The compiler calls it once, with constants, and keeps the result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
