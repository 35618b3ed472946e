"""Imports the libraries that only some commands need."""

import importlib
from typing import Any

from zeroskip._errors import ZeroskipError

_DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn"}


def require(module: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # A torchvision built for another PyTorch raises the latter.
        package = module.partition(".")[0]
        name = _DISTRIBUTIONS.get(package, package)
        raise ZeroskipError(
            f"this needs {name}, which cannot be imported ({error}). Install it with `pip install {name}`."
        ) from error
