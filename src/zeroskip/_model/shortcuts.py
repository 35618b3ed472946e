"""Hooks that round the feature maps which additions read, so that a CNN can stay in eight bits throughout."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.kept_scales import KeptScales
from zeroskip._model.onnx_nodes import exported_map, is_exporting
from zeroskip._model.rounded_products import straight_through
from zeroskip._model.rounding import Precision, dtype_of, key_dtype, rounding_key

_library = torch.library.Library("zeroskip", "FRAGMENT")


class Shortcut(NamedTuple):
    """A feature map that is rounded where it enters or leaves a module."""

    path: str
    """The module's name in the model."""
    side: Literal["input", "output"]
    precision: Precision
    scales: Tensor
    """float32, positive, one for each channel."""


def shortcuts_of(model: nn.Module) -> list[Shortcut]:
    """With their scales on the CPU."""
    return [
        Shortcut(path, hook.side, hook.precision, hook.scales.values)
        for path, module in model.named_modules()
        for _, _, hook in _hooks(module)
    ]


def attach_shortcuts(model: nn.Module, shortcuts: Iterable[Shortcut]) -> None:
    """They take the place of all that the model has. If one does not fit, the model is as it was."""
    modules, shortcuts = dict(model.named_modules(remove_duplicate=False)), list(shortcuts)
    for path, side, _, scales in shortcuts:
        if path not in modules or side not in ("input", "output"):
            raise ZeroskipError(f"the model has no module {path!r} whose {side} could be rounded.")
        if scales.ndim != 1 or scales.dtype != torch.float32 or not (scales.isfinite() & (scales > 0)).all():
            raise ZeroskipError(f"the scales of the {side} of {path!r} are not positive, finite float32.")
    detach_shortcuts(model)
    for shortcut in {(modules[each.path], each.side): each for each in shortcuts}.values():
        module = modules[shortcut.path]
        if shortcut.side == "input":
            module.register_forward_pre_hook(_RoundsMap(module, shortcut))
        else:
            module.register_forward_hook(_RoundsMap(module, shortcut))


def detach_shortcuts(model: nn.Module) -> None:
    for module in model.modules():
        for hooks, key, hook in list(_hooks(module)):
            hook.scales.remove(module)
            del hooks[key]


class _RoundsMap:
    def __init__(self, module: nn.Module, shortcut: Shortcut) -> None:
        self.side, self.precision = shortcut.side, shortcut.precision
        device = next((each.device for each in module.parameters() if not each.is_meta), "cpu")
        self.scales = KeptScales(module, f"{self.side}_map_scales", shortcut.scales.to(device))
        self.key = rounding_key(dtype_of(self.precision), self.scales.values, is_static=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any = None) -> Any:
        if self.side == "output":
            return self._rounded(module, output)
        return (self._rounded(module, args[0]), *args[1:]) if args else None

    def _rounded(self, module: nn.Module, x: Tensor) -> Tensor:
        if is_exporting():
            return exported_map(x, self.scales.read(module, x.device), dtype_of(self.precision))
        if torch.jit.is_tracing():
            return map_on_grid(x, self.scales.read(module, x.device), dtype_of(self.precision))
        return torch.ops.zeroskip.round_map(x, self.scales.bits(module, x.device), self.key)


def _hooks(module: nn.Module) -> Iterator[tuple[dict[int, Any], int, _RoundsMap]]:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        yield from ((hooks, key, hook) for key, hook in hooks.items() if isinstance(hook, _RoundsMap))


def map_on_grid(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    scales = scales[:, None, None]
    return (straight_through(x.float() / scales, dtype) * scales).to(x.dtype)


def _round_map(x: Tensor, scale_bits: Tensor, key: str) -> Tensor:
    """A feature map on the grid of these channel scales, whose `rounding_key` is `key`.

    The scales are float32 viewed as int32, which `Module.to` does not cast. It is one op, so that a captured
    graph shows where a map that an addition reads may stay in eight bits.
    """
    return map_on_grid(x, scale_bits.view(torch.float32), key_dtype(key))


_library.define("round_map(Tensor x, Tensor scale_bits, str key) -> Tensor")
_library.impl("round_map", _round_map, "CompositeImplicitAutograd")
