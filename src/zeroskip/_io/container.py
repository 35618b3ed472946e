"""The safetensors file around a saved model: its version, its checksums, and writing it atomically."""

import hashlib
import json
import math
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight, from_parts
from zeroskip._formats.quantized import SCALES, Scheme
from zeroskip._io import preprocessing
from zeroskip._io.checkpoint_folder import MANIFEST_FILE, find_files
from zeroskip._io.matrix_entries import MOST_ELEMENTS
from zeroskip._io.request import dtype_name
from zeroskip._io.saved_rounding import Rounding
from zeroskip._io.shards import Shards
from zeroskip._model.reshape import Reshape
from zeroskip._model.rounding import Precision, Quantization
from zeroskip._model.shortcuts import Shortcut

VERSION = 2
TOKENIZER_KEY = ":tokenizer"
"""A tensor of bytes, since a large vocabulary would pass the limit of the header."""
_MOST_HEADER_BYTES = 2**23
"""And a hundredth of the file, since a large model has many tensors to list."""

_VERSION_KEY, _MANIFEST_KEY, _DIGEST_KEY = "zeroskip.version", "zeroskip.manifest", "zeroskip.sha256"
_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_NONSENSE = (
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    RecursionError,
    SafetensorError,
)

_opened = ContextVar[list[Path]]("opened")


def check_target(path: Path) -> None:
    """A file is renamed into place, which would destroy a pipe or a device and ignore a write protection."""
    try:
        with suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if not stat.S_ISREG(mode):
                raise ValueError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
            if not os.access(path, os.W_OK):
                raise ValueError("it is write-protected")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZeroskipError(f"cannot write {path}: {cause}. Name another file.") from error


def write_container(path: Path, manifest: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The file is whole and on disk before it takes the place of an old one."""
    check_target(path)
    stored = separate(tensors)
    text = json.dumps({"contents": summaries(stored), **manifest})
    metadata = {_VERSION_KEY: str(VERSION), _MANIFEST_KEY: text, _DIGEST_KEY: _digest(text)}
    try:
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".zeroskip-", dir=target.parent) as folder:
            draft, ordinary = Path(folder) / "draft", Path(folder) / "ordinary"
            ordinary.touch()
            save_file(stored, draft, metadata)
            _check_header(draft)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(target if target.is_file() else ordinary, draft)
            draft.replace(target)
    except (OSError, SafetensorError, ZeroskipError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ZeroskipError(f"cannot write {path}: {cause}. Any file that was there is unchanged.") from error


def is_container(file: Any) -> bool:
    """Whether `save` wrote this open safetensors file."""
    return any(key.startswith("zeroskip.") for key in file.metadata() or {})


def was_saved_here(path: Path) -> bool:
    """Whether `save` wrote the file at this path."""
    with suppress(SafetensorError, OSError):
        if path.is_file():
            with safe_open(path, "pt") as file:
                return is_container(file)
    return False


@contextmanager
def noting_opened() -> Iterator[list[Path]]:
    """Lists the saved models that the block reads."""
    token = _opened.set([])
    try:
        yield _opened.get()
    finally:
        _opened.reset(token)


class Container:
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._bytes = file, path.stat().st_size
        _opened.get([]).append(path.absolute())
        metadata = file.metadata() or {}
        if _VERSION_KEY not in metadata:
            raise ZeroskipError(
                "zeroskip.save did not write it. For a checkpoint use zeroskip.read_checkpoint."
            )
        if metadata[_VERSION_KEY] not in map(str, range(1, VERSION + 1)):
            raise ZeroskipError(
                f"its format version is {metadata[_VERSION_KEY][:20]!r}, and this release reads up to "
                f"version {VERSION}. Upgrade zeroskip."
            )
        self.version = int(metadata[_VERSION_KEY])
        text = metadata.get(_MANIFEST_KEY, "")
        if metadata.get(_DIGEST_KEY) != _digest(text):
            raise damaged("its manifest does not match its checksum")
        with reading_manifest():
            self.manifest: dict[str, Any] = json.loads(text)
            if "shards" in self.manifest:
                self._file = file = Shards(path.parent, self.manifest["shards"])
                self._bytes += file.nbytes
            if set(file.keys()) != set(self.manifest["contents"]):
                raise damaged("it does not hold the tensors that its manifest lists")
            placed = {key for name in self.manifest["tensors"] for key in self._keys(name)}
            placed |= {shortcut_key(x["module"], x["side"]) for x in self.manifest.get("shortcuts", ())}
            placed |= {TOKENIZER_KEY} if "tokenizer" in (self.manifest.get("preprocessing") or ()) else set()
            if set(file.keys()) != placed:
                raise damaged("its manifest does not give each of its tensors a place")

    def _keys(self, name: str) -> list[str]:
        entry = self.manifest["tensors"][name]
        if "packed" in entry:
            return [f"{name}:{part}" for part in entry["packed"]["parts"]]
        scales = [f"{name}:{part}" for part in SCALES if "scheme" in entry]
        return scales if "same_as" in entry else [name, *scales]

    def shape(self, key: str) -> list[int]:
        return list(self._file.get_slice(key).get_shape())

    def tensor(self, key: str, device: torch.device | None = None) -> Tensor:
        tensor = self._file.get_tensor(key)
        if _summary(tensor) != self.manifest["contents"][key]:
            raise damaged(f"the tensor {key!r} does not match its checksum")
        return tensor.to(device, copy=True)  # The library's own memory is unaligned.

    def value(self, name: str, device: torch.device | None = None) -> Tensor | StoredWeight:
        """Of an entry of the manifest, as it is stored. A tensor that is not packed comes on `device`."""
        if (packed := self.manifest["tensors"][name].get("packed")) is None:
            return self.tensor(name, device)
        parts = {part: self.tensor(f"{name}:{part}") for part in dict.fromkeys(packed["parts"])}
        scheme = self._scheme(name)
        try:
            return from_parts(packed["format"], packed["shape"], packed["pattern"], parts, scheme)
        except ZeroskipError as error:
            raise ZeroskipError(
                f"in the packed weight {name!r}, {error}. Upgrade zeroskip, or save it again."
            ) from error

    def rounding(self) -> Rounding:
        layers = {}
        for name in self.manifest["tensors"]:
            if scheme := self._scheme(name):
                scales, input_scales = (self._scales(f"{name}:{part}") for part in SCALES)
                layers[name] = Quantization(scheme.precision, scales, input_scales, scheme.is_static)
        return Rounding(layers, [self._shortcut(each) for each in self.manifest.get("shortcuts", ())])

    def preprocessing(self) -> dict[str, Any] | None:
        if (saved := self.manifest.get("preprocessing")) is None:
            return None
        if "tokenizer" in saved:
            saved = saved | {"tokenizer": self.tensor(TOKENIZER_KEY).numpy().tobytes().decode()}
        return preprocessing.checked(saved)

    def sizes(self) -> list[int]:
        """The elements of each entry once it is unpacked. A file may claim a thousand zeros for each byte."""
        entries = self.manifest["tensors"]
        own = {
            name: math.prod(self.reshape(name).module_shape if "packed" in entry else self.shape(name))
            for name, entry in entries.items()
            if "same_as" not in entry
        }
        if sum(own.values()) - 1000 * self._bytes > MOST_ELEMENTS:
            raise ZeroskipError(f"its weights claim more zeros than the limit of {MOST_ELEMENTS:,} elements.")
        return [own[entry.get("same_as", name)] for name, entry in entries.items()]

    def _scheme(self, name: str) -> Scheme | None:
        if (saved := self.manifest["tensors"][name].get("scheme")) is None:
            return None
        scheme = Scheme(_known_precision(saved["precision"]), saved["is_static"], saved["dtype"])
        scheme = scheme._replace(is_full=saved.get("is_full", False))
        if {type(scheme.is_static), type(scheme.is_full)} != {bool} or scheme.dtype not in _FLOAT_DTYPES:
            raise damaged(f"the scheme of {name!r} makes no sense")
        return scheme

    def _shortcut(self, saved: Mapping[str, Any]) -> Shortcut:
        path, side, precision = saved["module"], saved["side"], _known_precision(saved["precision"])
        if side not in ("input", "output") or precision == "int8-weights":
            raise damaged(f"the shortcut at {path!r} makes no sense")
        return Shortcut(path, side, precision, self._scales(shortcut_key(path, side)))

    def _scales(self, key: str) -> Tensor:
        scales = self.tensor(key)
        is_vector = scales.dtype == torch.float32 and scales.ndim == 1 and len(scales)
        if not (is_vector and (scales.isfinite() & (scales > 0)).all()):
            raise damaged(f"{key!r} is not a vector of positive, finite float32")
        return scales

    def reshape(self, name: str) -> Reshape:
        """Of a packed entry."""
        packed = self.manifest["tensors"][name]["packed"]
        shape, groups = tuple(packed["shape"]), packed.get("groups", 1) * bool(packed["transposed"])
        matrix = shape[:: -1 if groups else 1]
        own = tuple(packed.get("module_shape") or matrix)
        is_whole = all(type(size) is int and size >= 0 for size in (*own, groups))
        fits = (own, groups > 1) == (matrix, False) if len(own) == 2 else math.prod(own) == math.prod(shape)
        if not (is_whole and fits) or shape[0] % (groups or 1):
            raise damaged(f"the shapes of {name!r} do not agree")
        return Reshape(own, shape, groups)

    def state_dict(self) -> dict[str, Tensor]:
        """Unpacked, for a reader that has no model to put it in."""
        entries = self.manifest["tensors"]
        stored = {name: self.value(name) for name in entries if "same_as" not in entries[name]}
        # Beyond a thousand zeros a byte, a few bytes could ask for any amount of memory.
        if sum(each.shape.numel() - 1000 * each.nbytes for each in stored.values()) > MOST_ELEMENTS:
            raise ZeroskipError(f"its weights claim more zeros than the limit of {MOST_ELEMENTS:,} elements.")
        values = {name: self._unpacked(name, stored.pop(name)) for name in list(stored)}
        kept = [name for name in entries if entries[name]["role"] != "non_persistent"]
        return {name: values[entries[name].get("same_as", name)] for name in kept}

    def _unpacked(self, name: str, value: Tensor | StoredWeight) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.shape.numel() > MOST_ELEMENTS:
            raise ZeroskipError(
                f"{name!r} claims the shape {list(value.shape)}, and the limit is {MOST_ELEMENTS:,} elements."
            )
        return self.reshape(name).to_module(value.to_dense()).contiguous()


@contextmanager
def reading_manifest() -> Iterator[None]:
    """A manifest can match its checksum and still make no sense, if zeroskip did not write it."""
    try:
        yield
    except ZeroskipError:
        raise
    except _NONSENSE as error:
        raise damaged(f"its manifest makes no sense ({type(error).__name__}: {error!s:.200})") from error


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Any ZeroskipError inside the block comes out naming the file."""
    try:
        if (path / MANIFEST_FILE).is_file():
            path = find_files(path).shards[0]  # transformers may have saved another model there since.
        if not path.is_file():
            raise ZeroskipError(
                f"it is a folder with no {MANIFEST_FILE}." if path.is_dir() else "there is no such file."
            )
        _check_header(path)
        try:
            file = safe_open(path, "pt", backend="pread")  # Mapped, the whole file would stay in memory.
        except SafetensorError as error:
            raise ZeroskipError(f"it is damaged or not a safetensors file ({error}).") from error
        with file:
            yield Container(file, path)
    except (ZeroskipError, OSError) as error:
        raise ZeroskipError(f"cannot load {path}: {error}") from error


def shortcut_key(module: str, side: str) -> str:
    return f"{module}:{side}_map_scales"


def _known_precision(precision: Any) -> Precision:
    if precision not in get_args(Precision):
        raise ZeroskipError(f"the precision {precision!r:.20} is unknown to this release. Upgrade zeroskip.")
    return precision


def damaged(cause: str) -> ZeroskipError:
    return ZeroskipError(f"it is damaged: {cause}. Copy or save it again.")


def _check_header(path: Path) -> None:
    """Before it is parsed. One that is longer than its file is damage, which safetensors reports."""
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
    if (limit := _MOST_HEADER_BYTES + size // 100) < length <= size:
        raise ZeroskipError(f"its manifest and header take {length:,} bytes, and the limit is {limit:,}.")


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, on the CPU, and each in memory of its own, as safetensors wants them."""
    stored, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage()
        is_shared = memory.data_ptr() in seen or memory.nbytes() != tensor.nbytes
        stored[key] = tensor.clone() if is_shared else tensor
        seen.add(memory.data_ptr())
    return stored


def summaries(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The manifest's `contents`."""
    return {key: _summary(tensor) for key, tensor in tensors.items()}


def _summary(tensor: Tensor) -> dict[str, Any]:
    raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "crc32": zlib.crc32(raw.data)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
