"""Finds the files that make up a checkpoint: one in a folder, or shards and their index."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from zeroskip._errors import ZeroskipError

MANIFEST_FILE = "zeroskip-manifest.safetensors"
"""In a folder that `save_pretrained` wrote. It stands for all the shards."""

_MOST_JSON_BYTES = 2**26

# In the order that transformers looks for them.
USUAL_NAMES = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


class Files(NamedTuple):
    shards: list[Path]
    places: dict[str, str]
    """The shard of each tensor, if an index says so."""


def find_files(path: Path) -> Files:
    files = _listed_files(path)
    manifest = files.shards[0].with_name(MANIFEST_FILE)
    return Files([manifest], {}) if manifest in files.shards else files


def is_file_name(name: Any) -> bool:
    """Whether it leads to no other folder."""
    return isinstance(name, str) and Path(name).name == name and "\0" not in name


def _listed_files(path: Path) -> Files:
    if path.is_dir():
        path /= main_file([each.name for each in path.iterdir() if not each.is_dir()])
        if path.stem != "adapter_model" and path.with_name("adapter_config.json").is_file():
            raise ZeroskipError(
                f"the folder holds a PEFT adapter, which {path.name} lacks. Save what merge_and_unload() "
                f"gives in a folder of its own, or name {path.name} as the weights to leave the adapter out."
            )
    if path.suffix.lower() == ".json":
        return _indexed(path)
    for index in sorted(path.parent.glob("*.index.json")):
        with suppress(ZeroskipError, OSError):  # It may be another checkpoint's.
            if path in (files := _indexed(index)).shards:
                return files
    if not (shard := _SHARD.fullmatch(path.name)):
        return Files([path], {})
    prefix, number, suffix, count = shard.groups()
    numbers = range(max(int(count), int(number)) + 1)
    zeroth, *shards = (path.with_name(f"{prefix}{each:0{len(number)}}{suffix}") for each in numbers)
    return Files([zeroth, *shards] if zeroth == path or zeroth.exists() else shards, {})


def main_file(names: Collection[str]) -> str:
    """The one that stands for a folder with these files."""
    if usual := next((name for name in USUAL_NAMES if name in names), None):
        return usual
    names = sorted(name for name in names if not name.startswith("."))
    indexes = [name for name in names if name.endswith(".index.json")]
    found = indexes or [name for name in names if name.lower().endswith(_SUFFIXES)]
    if len({_SHARD.sub(r"\1\3", name) for name in found}) != 1:
        listed = ", ".join(found[:6]) or f"no {', '.join(_SUFFIXES)} file"
        raise ZeroskipError(f"the folder holds {listed}. Name the checkpoint's own file.")
    return found[0]


def read_json(path: Path) -> Any:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ZeroskipError(f"{path.name} is larger than the limit of {_MOST_JSON_BYTES:,} bytes.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ZeroskipError(f"{path.name} is damaged ({error}).") from error


def _indexed(index: Path) -> Files:
    contents = read_json(index)
    try:
        places = contents["weight_map"]
        names = sorted(set(places.values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ZeroskipError(f"{index.name} is no index of shards with a 'weight_map' ({error!r}).") from error
    for name in names:
        if not is_file_name(name):
            raise ZeroskipError(f"{index.name} names the shard {name!r}. Shards must lie beside their index.")
    if not names:
        raise ZeroskipError(f"{index.name} lists no tensor.")
    return Files([index.parent / name for name in names], places)
