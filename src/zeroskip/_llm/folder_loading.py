"""Fills the model that `from_pretrained` has built, which may be for another task, from a packed folder."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._formats import StoredWeight
from zeroskip._io.architecture import tensor_slots
from zeroskip._io.checkpoint_folder import MANIFEST_FILE
from zeroskip._io.container import Container, open_container, reading_manifest
from zeroskip._io.loading import assign
from zeroskip._io.request import Request
from zeroskip._io.saved_rounding import Rounding

_NOT_ACCELERATED = Request("memory", cuda_graph=None, compile=False)
_POOLER = re.compile(r"(^|\.)pooler\.")
"""The one part of a base model that some tasks leave out."""


class PackedFolder:
    """Making one checks all that can be checked without reading a weight."""

    def __init__(self, manifest_file: Path, model: Any) -> None:
        self._path, self._model = manifest_file, model
        with open_container(manifest_file) as container, reading_manifest():
            saved = container.manifest["acceleration"]
            self.request = _NOT_ACCELERATED if saved is None else Request.from_manifest(saved)
            self._manifest = container.manifest
            entries = {k: v for k, v in self._manifest["tensors"].items() if v["role"] != "non_persistent"}
            slots = {k: v for k, v in tensor_slots(model).items() if v.role != "non_persistent"}
            own_name = _renaming(model, entries, slots)
            self.sources = {own_name(k): v.get("same_as", k) for k, v in entries.items()}
            """For each tensor of the model that the folder fills, the entry that holds its values."""
            left_over = [name for name in self.sources if name not in slots]
            self.sources = {name: source for name, source in self.sources.items() if name in slots}
            for pair in model.all_tied_weights_keys.items():
                if known := next(filter(None, map(self.sources.get, pair)), None):
                    self.sources = dict.fromkeys(pair, known) | self.sources
            self.missing = {name: slot for name, slot in slots.items() if name not in self.sources}
            self._check_names(left_over)
            for name, source in self.sources.items():
                _check_shape(container, source, name, slots[name].tensor)
            self._rounding = self._renamed(container.rounding(), own_name)
            self._rounding.check(model)

    def bytes_per_element(self, name: str, tensor: Tensor) -> float:
        """As the loaded model will hold it."""
        entry = self._manifest["tensors"].get(source := self.sources.get(name), {})
        if "packed" not in entry:
            return tensor.itemsize
        total = 0
        for part in entry["packed"]["parts"]:
            stored = self._manifest["contents"][f"{source}:{part}"]
            is_cast = part == "values" and "scheme" not in entry
            total += (
                math.prod(stored["shape"]) * (tensor if is_cast else vars(torch)[stored["dtype"]]).itemsize
            )
        return total / tensor.numel()

    def fill(self, place_of: Callable[[str, Tensor], tuple[torch.device, torch.dtype]]) -> None:
        """Each weight goes from its shard to its device, and is never unpacked on the way."""
        model, values, reshapes = self._model, dict[str, Any](), {}
        slots = tensor_slots(model)
        with torch.inference_mode(False), torch.no_grad():
            with open_container(self._path) as container, reading_manifest():
                for name, source in self.sources.items():
                    if source not in values:
                        values[source] = container.value(source).to(*place_of(name, slots[name].tensor))
                        if isinstance(values[source], StoredWeight):
                            reshapes[source] = container.reshape(source)
            entries = {name: {"same_as": source} for name, source in self.sources.items()}
            assign(model, entries, values, reshapes, {}, keep_packed=True)
            self._rounding.apply(model)

    def _check_names(self, left_over: list[str]) -> None:
        """Only a new task's head may be left for transformers to initialise."""
        model, missing = self._model, list(self.missing)
        if self._manifest["model"] != type(model).__name__:
            base = "" if model.base_model is model else f"{model.base_model_prefix}."
            left_over, missing = [], [x for x in missing if x.startswith(base) and not _POOLER.search(x)]
        if missing or left_over:
            cause = f"it has no {missing[0]!r}" if missing else f"the model has no {left_over[0]!r}"
            raise ZeroskipError(
                f"it holds a {self._manifest['model']} that does not fit this {type(model).__name__}: "
                f"{cause}. Use the config and the release of transformers that it was saved with."
            )

    def _renamed(self, saved: Rounding, own_name: Callable[[str], str]) -> Rounding:
        layers = {own_name(k): v for k, v in saved.layers.items() if own_name(k) in self.sources}
        modules = dict(self._model.named_modules(remove_duplicate=False))
        shortcuts = [each._replace(path=own_name(each.path)) for each in saved.shortcuts]
        return Rounding(layers, [each for each in shortcuts if each.path in modules])


def note_folder(model: Any, path: Path) -> bool:
    """Whether `path` is a packed folder. If so the model names it, since its tokenizer lies there."""
    if is_packed := (path / MANIFEST_FILE).is_file() and hasattr(model, "name_or_path"):
        model.name_or_path = model.config.name_or_path = str(path)
    return is_packed


def _renaming(model: Any, saved: Mapping[str, Any], own: Mapping[str, Any]) -> Callable[[str], str]:
    """From the folder's names to the model's. A task's model has the base model under a prefix."""
    prefix, loader = f"{model.base_model_prefix}.", require("transformers.core_model_loading")
    conversions = require("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, loader.WeightRenaming)]

    def rename(is_old: bool, added: str, removed: str, name: str) -> str:
        # This release of transformers may have renamed modules since the folder was saved.
        name = loader.rename_source_key(name, renamings, [])[0] if is_old else name
        return added + name.removeprefix(removed)

    prefixes = ("", ""), (prefix, ""), ("", prefix)
    ways = [partial(rename, is_old, *pair) for is_old in (False, True) for pair in prefixes]
    return max(ways, key=lambda way: sum(way(name) in own for name in saved))


def _check_shape(container: Container, source: str, name: str, tensor: Tensor) -> None:
    is_packed = "packed" in container.manifest["tensors"][source]
    shape = list(container.reshape(source).module_shape) if is_packed else container.shape(source)
    if shape != list(tensor.shape):
        raise ZeroskipError(
            f"{name!r} is {shape} there and {list(tensor.shape)} in the model. Load it with its own config, "
            "and change what zeroskip.to_dense gives."
        )
