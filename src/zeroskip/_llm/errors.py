"""What can stop the decode loop."""

import torch

from zeroskip._errors import ZeroskipError


class Unsupported(Exception):
    """Only transformers' own loop gives the right result. The message says why."""


class OutOfMemory(ZeroskipError, torch.OutOfMemoryError):
    """Code that catches PyTorch's error, to try a smaller batch, catches this too."""
