"""Paths as users type them."""

import os
from pathlib import Path
from typing import Any

from zeroskip._errors import ZeroskipError


def as_path(path: Any) -> Path:
    """A `~name` that is no user's stays as it is, as in a shell. `Path.expanduser` would raise."""
    if not isinstance(path, str | os.PathLike):
        raise ZeroskipError(f"the path must be a string or a Path, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111
