"""Dynamo and Inductor, the two halves of torch.compile. They are imported on first use, which is slow."""

import builtins
import copy
import importlib
import itertools
import logging
import types
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from zeroskip._runtime.guards import Watch, shorten

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

MOST_TRACES = 12
"""Of one function. A call that fits none of them runs as plain Python."""

_SETTINGS = {
    # By default Dynamo saves itself these guards, and would miss a new hook or a cast parameter.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "trace_numpy": False,
    "specialize_float": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # Its own limits count the traces of all the models of a class together.
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "invalidate_compile_context_weakrefs": True,
}

_log = logging.getLogger(__name__)
_numbers = itertools.count()


def _private(name: str) -> Any:
    return importlib.import_module(f"torch._{name}")


def _call(function: Callable[..., Any], args: Any, kwargs: Any, watch: Watch | None) -> Any:
    return function(*args, **kwargs)


def _needed_guards(on_classes: Callable[[set[type]], None], guards: Sequence[Any]) -> list[bool]:
    """A subclass with `inner_names` describes those tensors in its metadata, which has a guard of its own."""
    on_classes({guard.value if isinstance(guard.value, type) else type(guard.value) for guard in guards})
    owners = {guard.name for guard in guards if hasattr(type(guard.value), "inner_names")}
    marks = (".inner_", ".__tensor_flatten__")
    return [not any(guard.name.rpartition(mark)[0] in owners for mark in marks) for guard in guards]


def guarded_caller(
    backend: Backend, on_classes: Callable[[set[type]], None], *, static_shapes: bool
) -> Callable[..., Any]:
    """Gives `caller(function, args, kwargs, watch)`, which runs the function's ops as `backend`'s graphs.

    Each graph has guards, and is traced again where one fails. Whatever cannot be traced runs as Python.
    `watch` is that of the module whose method the function is, or None. `on_classes` gets the classes of
    all that each trace looked at.
    """
    dynamo, traces = _private("dynamo"), Counter[types.CodeType]()
    context = dynamo.optimize(backend, guard_filter_fn=partial(_needed_guards, on_classes))
    trace = getattr(context, "callback", None)  # Absent where the environment turns the compiler off.
    frames = _private("dynamo.types")
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    settings = _SETTINGS | {"automatic_dynamic_shapes": not static_shapes, "assume_static_by_default": True}

    def on_miss(frame: Any, *rest: Any) -> Any:
        code = frame.f_code
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if trace is not None and traces[code] < MOST_TRACES and not is_capturing:
            try:
                with dynamo.config.patch(settings):
                    result = trace(frame, *rest)
                traces[code] += result.guarded_code is not None
                if code is root and result.guarded_code is not None:
                    shorten(result.guarded_code.guard_manager)
                if traces[code] == MOST_TRACES:
                    _log.warning("%s keeps changing. Its further variants run unfused.", code.co_qualname)
                return result
            except Exception as error:  # If the fault is the model's, Python is about to raise it.
                traces[code] += 1
                level = (
                    logging.WARNING if isinstance(error, dynamo.exc.BackendCompilerFailed) else logging.INFO
                )
                _log.log(level, "%s could not be traced, and runs unfused: %s", code.co_qualname, error)
        return frames.ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)

    vars(on_miss)["_torchdynamo_orig_backend"] = trace
    context.callback = on_miss
    # Dynamo keeps traces on a code object, and in its globals. These go when the caller does.
    root = _call.__code__.replace(co_name=f"forward_{next(_numbers)}", co_qualname="The model")
    return context(types.FunctionType(root, {"__name__": __name__, "__builtins__": vars(builtins)}))


def preprocess_enclosing_graph(transform: Callable[[fx.GraphModule], fx.GraphModule]) -> None:
    """While someone else's torch.compile traces, has its backend get the transformed graph."""
    output = _private("dynamo.symbolic_convert").InstructionTranslator.current_tx().output
    backend = output.compiler_fn
    if not output.export and getattr(backend, "transform", None) is not transform:

        def transforming(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
            return backend(transform(module), inputs, **options)

        vars(transforming).update(transform=transform, _torchdynamo_orig_backend=backend)
        output.compiler_fn = transforming


def compile_with_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """For the shapes of these inputs. Weights are not frozen, so the code reads them on every call."""
    options = {"config_patches": {"fallback_random": True, "freezing": False, "triton.cudagraphs": False}}
    with torch.inference_mode(False), torch.no_grad():
        return _private("inductor").standalone_compile(
            module, list(inputs), dynamic_shapes="from_example_inputs", options=options
        )


def copy_graph(graph: fx.Graph) -> fx.Graph:
    copied = copy.deepcopy(graph)
    for old, new in zip(graph.nodes, copied.nodes, strict=True):
        vars(new).update({name: each for name, each in vars(old).items() if name.startswith("_dynamo")})
    return copied


def value_of(node: Any) -> Any:
    """The fake value that a node of Dynamo's graph gave when it was traced."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def size_when_traced(size: Any) -> Any:
    """Unlike `int`, this does not tie the graph to that size."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views, fake or real."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # Inside vmap.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether a graph's input is a parameter or a buffer, and so keeps its address from call to call."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
