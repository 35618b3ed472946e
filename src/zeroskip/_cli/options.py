"""The options that several commands share."""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from zeroskip._errors import ZeroskipError

DEFAULT_PATTERN = "shuffled:64"


class Precision(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
Dtype = Annotated[Precision | None, typer.Option(show_default="float16 on a GPU, float32 on a CPU")]
Sparsity = Annotated[float | None, typer.Option(help="The share of zeros, such as 0.75.")]
PATTERN_HELP = "unstructured, 2:4, vector:V, shuffled:V, block:V or V:2:M."


def choose_device(name: str | None) -> torch.device:
    kind, colon, index = (name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ZeroskipError(f"unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ZeroskipError(
            f"there is no device {name!r}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu, "
            "or see `zeroskip doctor`."
        )
    return torch.device("cuda", int(index or 0))


def choose_dtype(precision: Precision | None, device: torch.device) -> torch.dtype:
    if precision is None:
        return torch.float16 if device.type == "cuda" else torch.float32
    return getattr(torch, precision.value)


def check_output(path: Path) -> None:
    """Raises now, and not after the slow work, if the file cannot be written."""
    if path.is_dir():
        raise ZeroskipError(f"cannot write {path}: it is a folder. Name a file.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ZeroskipError(
            f"cannot write {path}: {error.strerror} ({path.parent}). Name a file in a folder that exists and "
            "can be written."
        ) from error
