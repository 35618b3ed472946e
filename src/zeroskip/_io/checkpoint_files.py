"""Opens the files of a checkpoint: safetensors, PyTorch's own format, and shards of either."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_folder import Files
from zeroskip._io.container import Container, is_container, reading_manifest
from zeroskip._io.matrix_entries import MOST_ELEMENTS

_MOST_INFLATED_BYTES = 2**30


def read_contents(files: Files) -> Any:
    """What was saved. The tensors of shards come as one dict."""
    if len(files.shards) == 1 and not files.places:
        return _read_file(files.shards[0])
    state = _read_shards(files.shards)
    if missing := next((name for name in files.places if name not in state), None):
        raise ZeroskipError(
            f"{missing!r} is not in {files.places[missing]}, where the index puts it. Download both again."
        )
    return state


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


def _read_shards(paths: list[Path]) -> dict[str, Any]:
    if missing := next((path for path in paths if not path.is_file()), None):
        raise ZeroskipError(f"the shard {missing.name} is missing. Copy all {len(paths)} into one folder.")
    state: dict[str, Any] = {}
    for path in paths:
        try:
            shard = _read_file(path)
        except ZeroskipError as error:
            raise ZeroskipError(f"shard {path.name}: {error}") from None
        if not isinstance(shard, dict) or state.keys() & shard.keys():
            raise ZeroskipError(f"{path.name} is not a shard of the same checkpoint as the others.")
        state.update(shard)
    return state


def _read_file(path: Path) -> Any:
    """Goes by the content, since files get renamed."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[8:9] == b"{" and start[5:8] == b"\0\0\0":
        return _read_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _read_pickle(path, start)
    if start.startswith(b"version https://git-lfs"):
        raise ZeroskipError("it is a Git LFS pointer and holds no weights. Run `git lfs pull`.")
    raise ZeroskipError(
        f"it starts with {start[:16]!r}, so it is neither a safetensors file nor one from torch.save. It may "
        "be damaged."
    )


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            if is_container(file):
                with reading_manifest():
                    return Container(file, path).state_dict()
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


def _read_pickle(path: Path, start: bytes) -> Any:
    try:
        if start.startswith(b"PK"):
            start = _start_of_pickle(path)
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
        if "Unsupported operand" in str(error) and not start.startswith(b"\x80\x02"):
            protocol = start[1] if start.startswith(b"\x80") and len(start) > 1 else "0 or 1"
            raise ZeroskipError(
                f"it was saved with pickle protocol {protocol}, which PyTorch cannot open without running "
                "its code. If you trust the file, load it yourself and save it with no pickle_protocol."
            ) from None
        raise ZeroskipError(
            f"it is cut short, damaged, or no plain checkpoint ({type(error).__name__}). Copy it again, or "
            "save model.state_dict() with torch.save."
        ) from error


def _start_of_pickle(path: Path) -> bytes:
    """Of the one in an archive, which is checked first."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise ZeroskipError("it is a TorchScript program, which is never run. Save its state_dict().")
        inflated = sum(member.file_size for member in members) - path.stat().st_size
        if inflated > _MOST_INFLATED_BYTES:
            raise ZeroskipError(
                f"it claims {inflated:,} bytes more than it has, and the limit is {_MOST_INFLATED_BYTES:,}."
            )
        with archive.open(next(x for x in members if x.filename.endswith("/data.pkl"))) as file:
            return file.read(2)
