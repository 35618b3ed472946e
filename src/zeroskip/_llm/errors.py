"""What can stop the decode loop."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zeroskip._errors import ZeroskipError


class Unsupported(Exception):
    """Only transformers' own loop gives the right result. The message says why."""


class OutOfMemory(ZeroskipError, torch.OutOfMemoryError):
    """Code that catches PyTorch's error, to try a smaller batch, catches this too."""


def is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_lack_of_memory(error):
            raise
        raise OutOfMemory(
            "generate() ran out of memory. Pass fewer or shorter prompts, or a lower max_new_tokens."
        ) from error
