"""What the tests of the CPU kernels share."""

import ctypes
import math
import mmap
from contextlib import contextmanager

import pytest
import torch
from hypothesis import strategies as st
from layer_cases import vector_mask

from zeroskip._kernels.cpu import library


@contextmanager
def three_eager_threads():
    """Even the smallest layer is shared out."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library, "LEAST_WORK", 1)
            yield
    finally:
        torch.set_num_threads(before)


@st.composite
def masks(draw, shape):
    torch.manual_seed(draw(st.integers(0, 1000)))
    length, density = draw(st.sampled_from([1, 1, 2, 4, 16])), draw(st.sampled_from([0.02, 0.1, 0.3, 0.6, 1]))
    mask = vector_mask(shape, length, density, shuffled=draw(st.booleans()), uneven=True)
    if draw(st.booleans()):
        mask[torch.rand(shape[0]) < 0.3] = False
    return mask


def against_a_wall(tensor, at_end):
    """A copy next to memory that cannot be touched."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    page, pages = mmap.PAGESIZE, math.ceil(tensor.itemsize * span / mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * page), dtype=tensor.dtype)
    for wall in (0, pages + 1):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + wall * page), page, 0)
    start = (pages + 1) * page // tensor.itemsize - span if at_end else page // tensor.itemsize
    return memory.as_strided(tensor.shape, tensor.stride(), start).copy_(tensor)
