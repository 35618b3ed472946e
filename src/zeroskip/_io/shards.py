"""Reads the shards of a packed folder as if they were one open safetensors file."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_folder import is_file_name


class Shards:
    def __init__(self, folder: Path, names: list[str]) -> None:
        if not all(map(is_file_name, names)):
            raise ValueError("a shard does not lie beside it")
        files = {folder / name: _open(folder / name) for name in names}
        self._places = {key: (path, file) for path, file in files.items() for key in file.keys()}  # noqa: SIM118
        self.nbytes = sum(path.stat().st_size for path in files)

    def keys(self) -> list[str]:
        return list(self._places)

    def get_slice(self, key: str) -> Any:
        return self._places[key][1].get_slice(key)

    def get_tensor(self, key: str) -> Tensor:
        # Mapped anew, since the pages that were read count as the process's memory while a mapping lasts.
        with _open(self._places[key][0]) as file:
            return file.get_tensor(key)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ZeroskipError(f"the shard {path.name} is missing. Copy or download the whole folder.")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ZeroskipError(
            f"the shard {path.name} is cut short or damaged ({error}). Copy or download it again."
        ) from error
