"""Opens the files of a checkpoint: safetensors, PyTorch's own format, and shards of either."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.container import Container, reading_manifest
from zeroskip._io.matrix_entries import MOST_ELEMENTS

_MOST_INFLATED_BYTES = 2**30
_MOST_INDEX_BYTES = 2**26

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


def read_contents(path: Path) -> Any:
    """What was saved. The tensors of shards come as one dict."""
    if path.is_dir():
        path = _main_file(path)
    if path.suffix.lower() == ".json":
        return _read_index(path)
    if shard := _SHARD.fullmatch(path.name):
        prefix, number, suffix, count = shard.groups()
        names = [f"{prefix}{index:0{len(number)}}{suffix}" for index in range(1, int(count) + 1)]
        return _read_shards(path.parent, names)
    return _read_file(path)


def plain_tensor(name: str, tensor: Tensor) -> Tensor:
    """Dense, and no part of a graph."""
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise ZeroskipError(f"{name!r} is a meta, quantized or nested tensor. Save floating-point weights.")
    holds_values = tensor.layout == torch.strided and tensor.nbytes <= tensor.untyped_storage().nbytes()
    if tensor.numel() > MOST_ELEMENTS and not holds_values:
        raise ZeroskipError(
            f"{name!r} claims the shape {list(tensor.shape)} without holding its values, and the limit for "
            f"that is {MOST_ELEMENTS:,} elements."
        )
    return tensor.detach().to_dense()


def _main_file(folder: Path) -> Path:
    for name in _USUAL_NAMES:
        for path in (folder / f"{name}.index.json", folder / name):
            if path.exists():
                return path
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    indexes = [path for path in files if path.name.endswith(".index.json")]
    found = indexes or [path for path in files if path.suffix.lower() in _SUFFIXES]
    if len({_SHARD.sub(r"\1\3", path.name) for path in found}) != 1:
        names = ", ".join(path.name for path in found[:6]) or f"no {', '.join(_SUFFIXES)} file"
        raise ZeroskipError(f"the folder holds {names}. Name the checkpoint's own file.")
    return found[0]


def _read_index(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_INDEX_BYTES:
        raise ZeroskipError(f"{path.name} is larger than the {_MOST_INDEX_BYTES:,} bytes an index may have.")
    try:
        places = json.loads(path.read_bytes())["weight_map"]
        names = sorted(set(places.values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ZeroskipError(f"{path.name} is no index of shards with a 'weight_map' ({error!r}).") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or "\0" in name:
            raise ZeroskipError(f"{path.name} names the shard {name!r}. Shards must lie beside their index.")
    state = _read_shards(path.parent, names)
    if missing := next((name for name in places if name not in state), None):
        raise ZeroskipError(
            f"{missing!r} is not in {places[missing]}, where the index puts it. Download both again."
        )
    return state


def _read_shards(folder: Path, names: list[str]) -> dict[str, Any]:
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        raise ZeroskipError(f"the shard {missing} is missing. Copy all {len(names)} into one folder.")
    state: dict[str, Any] = {}
    for name in names:
        try:
            shard = _read_file(folder / name)
        except ZeroskipError as error:
            raise ZeroskipError(f"shard {name}: {error}") from None
        if not isinstance(shard, dict) or state.keys() & shard.keys():
            raise ZeroskipError(f"{name} is not a shard of the same checkpoint as the others.")
        state.update(shard)
    return state


def _read_file(path: Path) -> Any:
    """Goes by the content, since files get renamed."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[8:9] == b"{" and start[5:8] == b"\0\0\0":
        return _read_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _read_pickle(path, is_zip=start.startswith(b"PK"))
    if start.startswith(b"version https://git-lfs"):
        raise ZeroskipError("it is a Git LFS pointer and holds no weights. Run `git lfs pull`.")
    raise ZeroskipError(
        f"it starts with {start[:16]!r}, so it is neither a safetensors file nor one from torch.save. It may "
        "be damaged."
    )


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            if any(key.startswith("zeroskip.") for key in file.metadata() or {}):
                with reading_manifest():
                    return Container(file).state_dict()
            # Copies, since a tensor that maps its file breaks when that file is written again.
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except ZeroskipError:
        raise
    except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise ZeroskipError(f"it is cut short or damaged ({error}). Copy or download it again.") from error


class _Skipped:
    """Stands in for an object that training scripts save beside the weights. It does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _plain_dict(*arguments: object) -> dict[Any, Any]:
    return {}


_SKIPPED_NAMES = (
    "argparse.Namespace",
    "builtins.dict",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib{inner}.{system}Path" for inner in ("", "._local") for system in ("Posix", "Windows")),
)
_STAND_INS: list[Any] = [(_plain_dict, "collections.defaultdict"), *((_Skipped, x) for x in _SKIPPED_NAMES)]


def _read_pickle(path: Path, *, is_zip: bool) -> Any:
    try:
        if is_zip:
            _check_archive(path)
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(_STAND_INS),
            torch.sparse.check_sparse_tensor_invariants(),
        ):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except ZeroskipError:
        raise
    except Exception as error:  # A damaged pickle fails in many ways.
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ZeroskipError(
                f"it holds a pickled {refused[1]}, and opening that would run code. If you trust the file, "
                "load it yourself and save model.state_dict() alone."
            ) from None
        raise ZeroskipError(
            f"it is cut short, damaged, or no plain checkpoint ({type(error).__name__}). Copy it again, or "
            "save model.state_dict() with torch.save."
        ) from error


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise ZeroskipError("it is a TorchScript program, which is never run. Save its state_dict().")
        inflated = sum(member.file_size for member in members) - path.stat().st_size
        if inflated > _MOST_INFLATED_BYTES:
            raise ZeroskipError(
                f"it claims {inflated:,} bytes more than it has, and the limit is {_MOST_INFLATED_BYTES:,}."
            )
