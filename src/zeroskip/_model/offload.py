"""The hooks that a `device_map` leaves on a model, known by their attributes so that none is imported."""

import itertools
from collections import ChainMap
from typing import Any, NamedTuple

from torch import Tensor, nn


class Offloaded(NamedTuple):
    """A tensor that is on the meta device between calls."""

    hook: Any
    key: str

    def read(self) -> Tensor:
        return self.hook.weights_map[self.key]

    def write(self, value: Tensor) -> None:
        """It then lies in memory: the file behind it may be the user's own checkpoint."""
        # A copy for each name of a tied weight, since `save_pretrained` refuses offloaded ones that are one.
        self.hook.weights_map = ChainMap({self.key: value.to("cpu", copy=True)}, self.hook.weights_map)


def device_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "weights_map")]


def offloaded_tensors(model: nn.Module) -> dict[str, Offloaded]:
    """Under every name."""
    found: dict[str, Offloaded] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for hook in (each for each in device_hooks(module) if each.offload):
            options = {"recurse": hook.place_submodules, "remove_duplicate": False}
            tensors = itertools.chain(module.named_parameters(**options), module.named_buffers(**options))
            found |= {f"{prefix}.{key}".lstrip("."): Offloaded(hook, key) for key, x in tensors if x.is_meta}
    return found


def remove_device_hooks(model: nn.Module) -> None:
    for module in filter(device_hooks, model.modules()):
        own = vars(module)
        del own["_hf_hook"], own["forward"]
        if getattr(before := own.pop("_old_forward"), "__func__", None) is not type(module).forward:
            own["forward"] = before
