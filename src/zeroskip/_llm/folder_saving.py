"""Writes a transformers model as a packed folder, with its configs and its tokenizer or processor."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._io import preprocessing
from zeroskip._io.architecture import tensor_slots
from zeroskip._io.libraries import transformers_models
from zeroskip._io.packed_folder import drafting, write_shards
from zeroskip._io.request import Request
from zeroskip._io.saving import contents_of
from zeroskip._llm.registration import QUANT_METHOD
from zeroskip._model.batches import model_dtype
from zeroskip._model.copies import without_live_masks

_OLDEST_TRANSFORMERS = 5
_USE_A_FILE = "Write it with zeroskip.save, and load it into a model that you build."


def check_transformers() -> Any:
    transformers = require("transformers")
    if int(transformers.__version__.partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise ZeroskipError(
            f"a packed folder needs transformers {_OLDEST_TRANSFORMERS}, and this is "
            f"{transformers.__version__}. Upgrade it, or use zeroskip.save and zeroskip.load."
        )
    return transformers


def check_savable(model: Any) -> None:
    """`from_pretrained` builds the model from its config alone, so that must give this model's tensors."""
    name = type(model).__name__
    if not isinstance(model, check_transformers().PreTrainedModel):
        raise ZeroskipError(
            f"a {name} is not a model of transformers. Save it as one file, or if it is a PEFT model, save "
            "what merge_and_unload() gives."
        )
    if type(model).__module__.startswith("transformers_modules."):
        raise ZeroskipError(f"{name} comes with code of its own, and a packed folder has none. {_USE_A_FILE}")
    try:
        with torch.device("meta"):
            built = _shapes(type(model)(copy.deepcopy(model.config)))
    except Exception as error:
        raise ZeroskipError(f"{name} cannot be built from its config ({error}). {_USE_A_FILE}") from error
    own = _shapes(without_live_masks(model))
    if differing := [key for key in own | built if own.get(key) != built.get(key)]:
        key = differing[0]
        raise ZeroskipError(
            f"{name} no longer matches its config: {key!r} is {own.get(key, 'absent')} in the model, and "
            f"{built.get(key, 'absent')} by the config. Update the config, or merge any adapter."
        )


def save_folder(model: Any, folder: Path, request: Request | None, given: Any, shard_size: Any) -> None:
    check_savable(model)
    most_bytes, config = _as_bytes(shard_size), copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model_dtype(model)
    config.quantization_config = {"quant_method": QUANT_METHOD}
    prepared = _known_preprocessing(model) if given is None else _savable(given)
    configs = [config, model.generation_config] if model.can_generate() else [config]
    with drafting(folder) as draft:
        for each in (*configs, prepared):
            _write(each, draft)
        write_shards(draft, *contents_of(model, request), most_bytes)


def _as_bytes(size: Any) -> int:
    with suppress(ValueError):
        if type(size) in (int, str):
            count = require("transformers.utils.hub").convert_file_size_to_int(size)
            if count > 0:
                return count
    raise ZeroskipError(f"max_shard_size is {size!r}. It takes a count of bytes, or a size such as '500MB'.")


def _shapes(model: nn.Module) -> dict[str, list[int]]:
    slots = tensor_slots(model).items()
    return {name: list(slot.tensor.shape) for name, slot in slots if slot.role != "non_persistent"}


def _known_preprocessing(model: Any) -> Any:
    """That of the file which the model came from, or else what lies where it was loaded from."""
    with suppress(Exception):  # The model is saved whatever has become of that place.
        if (kept := preprocessing.kept_by(model)) is not None:
            return _savable(preprocessing.restore(kept))
        if model.main_input_name == "input_ids" and model.config.get_text_config() is model.config:
            return _savable(transformers_models.preprocessing(model))
        if model.name_or_path:
            options = {"local_files_only": True, "trust_remote_code": False}
            return require("transformers").AutoProcessor.from_pretrained(model.name_or_path, **options)
    return None


def _savable(given: Any) -> Any:
    """An object that saves itself, or the settings of an image processor."""
    if hasattr(given, "save_pretrained") and callable(given) and not isinstance(given, nn.Module):
        return given
    if "images" in (described := preprocessing.describe(given)):
        return preprocessing.as_image_processor(described["images"])
    try:
        return transformers_models.open_tokenizer(given, local_files_only=True)
    except (OSError, ValueError) as error:
        raise ZeroskipError(f"there is no tokenizer {given!r} on this machine. Pass the object.") from error


def _write(item: Any, folder: Path) -> None:
    if isinstance(item, dict):
        (folder / "preprocessor_config.json").write_text(json.dumps(item, indent=2), encoding="utf-8")
    elif item is not None:
        try:
            item.save_pretrained(folder)
        except (ValueError, TypeError) as error:
            raise ZeroskipError(f"transformers refuses its {type(item).__name__}: {error}") from error
