"""`read_checkpoint`: a plain state dict from a checkpoint that was saved, and perhaps pruned, elsewhere."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_compressed import decompress
from zeroskip._io.checkpoint_files import plain_tensor, read_contents
from zeroskip._io.checkpoint_masks import apply_masks

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")
_DEEPEST_WRAPPING = 4


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """A state dict on the CPU, with every mask applied, that a plain model can load.

    `path` is a .safetensors, .pt, .pth or .bin file, an index of shards, or a folder that holds one of them.
    It takes the masks of torch.nn.utils.prune, torch.ao.pruning, ASP and ModelOpt, the two bitmask
    formats of compressed-tensors, and what `save` wrote. Nothing in the file is ever run.
    """
    if not isinstance(path, str | os.PathLike):
        raise ZeroskipError(
            f"read_checkpoint takes the path of a file or folder, not a {type(path).__name__}."
        )
    try:
        contents = read_contents(Path(path).expanduser())
        state = _without_prefixes(_tensors(_unwrapped(contents)))
        return apply_masks(decompress(state), _without_prefixes(_sparsifier_masks(contents)))
    except OSError as error:
        raise ZeroskipError(f"cannot read {error.filename or path}: {error.strerror or error}.") from error
    except ZeroskipError as error:
        raise ZeroskipError(f"{path}: {error}") from None


def _unwrapped(contents: Any) -> Mapping[Any, Any]:
    """The weights among an optimizer's state, an epoch and whatever else training saved."""
    for _ in range(_DEEPEST_WRAPPING):
        if not isinstance(contents, Mapping):
            raise ZeroskipError(
                f"it holds a {type(contents).__name__} and no state dict. Save model.state_dict()."
            )
        inner = [name for name in _WRAPPERS if isinstance(contents.get(name), Mapping)]
        others = [x for x in contents if _holds_tensors(contents[x]) and not str(x).endswith("_extra_state")]
        if not inner and not others and _holds_tensors(contents):
            return contents
        if not inner and (len(others) != 1 or _holds_tensors(contents)):
            break
        contents = contents[(inner or others)[0]]
    raise ZeroskipError(
        "it is not clear which of its entries are the weights. Save model.state_dict(), alone or under the "
        "key 'state_dict'."
    )


def _holds_tensors(value: Any) -> bool:
    """A single number, such as a loss, does not count."""
    return isinstance(value, Mapping) and any(isinstance(x, Tensor) and x.ndim for x in value.values())


def _tensors(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {str(name): plain_tensor(str(name), x) for name, x in state.items() if isinstance(x, Tensor)}


def _without_prefixes(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes what torch.compile and DistributedDataParallel add to every name."""
    state = {f".{name}".replace("._orig_mod.", ".")[1:]: tensor for name, tensor in state.items()}
    while state and all(name.startswith("module.") for name in state):
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    return state


def _sparsifier_masks(contents: Mapping[Any, Any]) -> dict[str, Tensor]:
    """From the state of a torch.ao.pruning sparsifier, if one was saved beside the weights."""
    for saved in contents.values():
        if isinstance(saved, Mapping) and "groups" in saved and isinstance(saved.get("state"), Mapping):
            entries = saved["state"].items()
            return _tensors({name: each.get("mask") for name, each in entries if isinstance(each, Mapping)})
    return {}
