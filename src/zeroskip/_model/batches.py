"""How an example or a batch is moved to a model and fed to it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.offload import offloaded_tensors
from zeroskip._runtime.subclass import tree_map

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Forward = Callable[[nn.Module, Any], Any]


def example_arguments(example: Any) -> Arguments:
    """An example is a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise ZeroskipError(
        f"the example is a {type(example).__name__}. It must be a tensor, a tuple of arguments or a "
        "mapping of keyword arguments."
    )


def inputs_of(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple | list) and batch else batch


def batch_arguments(batch: Any) -> Arguments:
    """A batch is a tensor, a mapping of keyword arguments, or a list or tuple that starts with one."""
    inputs = inputs_of(batch)
    if not isinstance(inputs, Tensor | Mapping):
        raise ZeroskipError(
            f"a batch holds a {type(inputs).__name__}. It must be a tensor, a mapping of keyword arguments, "
            "or a list or tuple whose first item is the input. For anything else pass "
            "forward=lambda model, batch: ..."
        )
    return example_arguments(inputs)


def iterate_batches(batches: Any, name: str) -> Iterator[Any]:
    """The batches in an iterable. A lone tensor or mapping is one batch, not a sequence of samples."""
    if isinstance(batches, Tensor | Mapping):
        return iter([batches])
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, str | bytes) or not is_iterable:
        raise ZeroskipError(
            f"{name} is a {type(batches).__name__}. It must be an iterable of batches, such as a list of "
            "tensors or a DataLoader."
        )
    return iter(batches)


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """`value` with `function` applied to each tensor inside its tuples, lists and mappings."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = {key: map_tensors(item, function) for key, item in value.items()}
        try:
            return type(value)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if isinstance(value, tuple | list):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor inside the tuples, lists and mappings of `value`, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def copied(value: Any) -> Any:
    """A copy of arguments that shares no memory with them."""
    return tree_map(
        lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), value
    )


def move(value: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Any:
    """`value` with its tensors on `device`, and the floating-point ones in `dtype` if that is given."""
    return map_tensors(value, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))


def parse_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ZeroskipError(f"cannot use device={device!r}: {cause}. Leave `device` out.") from None


def model_device(model: nn.Module) -> torch.device:
    """Where the model's first tensor lies, or is fetched to."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    if first is not None and first.is_meta and (places := offloaded_tensors(model)):
        return torch.device(next(iter(places.values())).hook.execution_device)
    return torch.device("cpu") if first is None else first.device


def model_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype of the model's first weight matrix. Norms are passed over: they often stay in fp32."""
    for module in model.modules():
        # To read a parametrized weight is to compute it, which on FSDP's shards corrupts memory.
        weight = None if nn.utils.parametrize.is_parametrized(module) else getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.ndim > 1:
            return weight.dtype
    return next((tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()), None)


def run_batch(model: nn.Module, batch: Any, forward: Forward | None = None) -> Any:
    """The model's output for one batch, which is first moved to the model's device.

    Inputs are also cast to the model's dtype, unless `forward` feeds them.
    """
    if forward is not None:
        return forward(model, move(batch, model_device(model)))
    args, kwargs = move(batch_arguments(batch), model_device(model), model_dtype(model))
    return model(*args, **kwargs)


def raise_batch_error(error: BaseException) -> NoReturn:
    """Raises what a model raised on a batch, as bad input where that is the likely cause."""
    if not isinstance(error, Exception) or isinstance(error, ZeroskipError | torch.OutOfMemoryError):
        raise error
    raise ZeroskipError(
        f"the model fails on a batch: {type(error).__name__}: {error}. Check that the batch fits the model, "
        "or pass forward=lambda model, batch: ..."
    ) from error


def main_output(output: Any) -> Tensor:
    """The tensor that a model is judged by: its logits, or else its first output that is not a loss."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not floats:
        raise ZeroskipError(
            f"the model returned a {type(output).__name__} that holds no floating-point tensor. Pass "
            "forward=lambda model, batch: ... that returns its logits or features."
        )
    return next((tensor for tensor in floats if tensor.ndim), floats[0])


def real_tokens(batch: Any) -> Tensor | None:
    """Which tokens of a batch are not padding, as [samples, tokens] of bool. None if it does not say."""
    inputs = inputs_of(batch)
    attention = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return attention != 0 if isinstance(attention, Tensor) and attention.ndim == 2 else None


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
