"""Turns the name of a model on the command line into the model and the kind of input that it takes."""

import difflib
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zeroskip._cli.sources.factory import open_factory
from zeroskip._cli.sources.hugging_face import open_transformers
from zeroskip._cli.sources.saved import open_saved, why_not_a_model
from zeroskip._cli.sources.source import ModelRequest, Source, cast_model
from zeroskip._cli.sources.vision import open_timm, open_torchvision, torchvision_names
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._io.container import was_saved_here
from zeroskip._io.libraries.transformers_models import HUB_ID
from zeroskip._io.paths import as_path

__all__ = ["ModelRequest", "Source", "cast_model", "names_checkpoint", "open_model"]

_FACTORY = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".index.json")
_WAYS = (
    "Name a timm or Hugging Face id, a torchvision model, a folder with a config.json, or "
    "package.module:factory."
)


def names_checkpoint(name: str) -> bool:
    """Whether it holds weights alone."""
    path = as_path(name)
    return (name.lower().endswith(_CHECKPOINT_SUFFIXES) or was_saved_here(path)) and bool(
        why_not_a_model(path)
    )


def open_model(request: ModelRequest) -> Source:
    source = _open(request)
    source.model.eval()
    return source


def _open(request: ModelRequest) -> Source:
    name, path = request.name, as_path(request.name)
    if (path / "config.json").is_file():
        return _open_folder(request, path)
    if names_checkpoint(name):
        raise ZeroskipError(f"{name} {why_not_a_model(path)}. Pass it as --weights. {_WAYS}")
    if was_saved_here(path):
        return open_saved(request, path)
    if _FACTORY.fullmatch(name):
        return open_factory(request)
    if name.startswith("timm/"):
        return open_timm(request, name.removeprefix("timm/"))
    classifiers = torchvision_names() if find_spec("torchvision") else []
    if name.startswith("torchvision/") or name in classifiers:
        return open_torchvision(request, name.removeprefix("torchvision/"))
    if "/" not in name and find_spec("timm") and require("timm").is_model(name):
        return open_timm(request, name)
    if path.exists() or not HUB_ID.fullmatch(name):
        raise ZeroskipError(f"{name} is not a model: no config.json lies there. {_WAYS}")
    try:
        return open_transformers(request, name)
    except ZeroskipError as error:
        close = difflib.get_close_matches(name, classifiers, 1, 0.8)
        raise ZeroskipError(f"{error} Did you mean {close[0]}?" if close else str(error)) from error


def _open_folder(request: ModelRequest, folder: Path) -> Source:
    try:
        config: Any = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise ZeroskipError(f"{folder / 'config.json'} is damaged ({error}).") from error
    if request.weights is None and not request.random:
        request = request._replace(weights=folder)
    if "model_type" in config:
        return open_transformers(request, str(folder))
    if "architecture" in config:
        return open_timm(request, f"local-dir:{folder}")
    raise ZeroskipError(f"{folder / 'config.json'} was written by neither transformers nor timm. {_WAYS}")
