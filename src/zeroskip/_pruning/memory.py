"""Gives freed memory back to the system."""

import ctypes
import sys

import torch


def release_memory(device: torch.device) -> None:
    """glibc keeps freed activations in its heap, in gaps that the next layer's sizes do not fit."""
    if device.type == "cpu" and sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim is not None:
            trim(0)
