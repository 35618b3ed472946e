"""A file that `save` wrote, read as a plain state dict with no model to put it in."""

from typing import Any

from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import from_parts
from zeroskip._io.container import Container, damaged
from zeroskip._io.matrix_entries import MOST_ELEMENTS


def is_saved_model(metadata: dict[str, str] | None) -> bool:
    return any(key.startswith("zeroskip.") for key in metadata or {})


def read_saved_model(file: Any) -> dict[str, Tensor]:
    """From an open safetensors file."""
    try:
        container = Container(file)
        entries = container.manifest["tensors"]
        values = {
            name: _tensor(container, name, entry) for name, entry in entries.items() if "same_as" not in entry
        }
        return {
            name: values[entry.get("same_as", name)]
            for name, entry in entries.items()
            if entry["role"] != "non_persistent"
        }
    except (AttributeError, LookupError, TypeError) as error:
        raise damaged(f"its manifest makes no sense ({type(error).__name__}: {error})") from error


def _tensor(container: Container, name: str, entry: Any) -> Tensor:
    if (packed := entry.get("packed")) is None:
        return container.tensor(name)
    parts = {part: container.tensor(f"{name}:{part}") for part in packed["parts"]}
    weight = from_parts(packed["format"], packed["shape"], packed["pattern"], parts)
    if weight.shape.numel() > MOST_ELEMENTS:
        raise ZeroskipError(
            f"{name!r} claims the shape {packed['shape']}, and the limit is {MOST_ELEMENTS:,} elements."
        )
    return weight.to_dense().t().contiguous() if packed["transposed"] else weight.to_dense()
