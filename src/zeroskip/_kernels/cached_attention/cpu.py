"""A step as one call of step.c."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._kernels.cached_attention.plain import PlainAttention
from zeroskip._kernels.cached_attention.storage import LARGEST_HEAD, Heads, Operands, Storage
from zeroskip._kernels.cpu.library import LEAST_WORK, NO_SCRATCH, compiling, opened
from zeroskip._runtime import native

_SOURCE = Path(__file__).with_name("step.c")
_DTYPES = (torch.float32, torch.bfloat16)

_HEADS, _CALL = struct.Struct("7q2d"), struct.Struct("PP2qPP3q" + "P4q" * 5)
_NO_ROTATION: tuple[int, ...] = (0,) * 10


def has_cpu_step(layers: Sequence[Heads], dtype: torch.dtype) -> bool:
    return dtype in _DTYPES and all(heads.size <= LARGEST_HEAD for heads in layers) and bool(_library())


class CpuAttention(PlainAttention):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._run, self._is_bfloat16 = _library().run_step, storage.dtype == torch.bfloat16  # type: ignore[union-attr]
        # Entries come from main memory, which takes longer than their multiplies.
        shared = self._is_bfloat16, LEAST_WORK // 4
        self._heads = [
            _HEADS.pack(h.queries, h.keys, h.size, h.reach, offset, *shared, h.scale, h.softcap or 0)
            for h, offset in zip(storage.layers, storage.offsets, strict=True)
        ]
        self.locate()

    def locate(self) -> None:
        storage = self.storage
        rooms = list(zip(storage.firsts, storage.lengths, strict=True))
        self._rooms = torch.tensor(rooms, dtype=torch.int64, device="cpu")
        self._places = storage.memory.data_ptr(), self._rooms.data_ptr(), storage.slots, len(rooms)

    def step(self, layer: int, positions: Tensor, operands: Operands) -> Tensor:
        q, k, v, cos, sin = operands
        _, queries, tokens, size = q.shape
        out, is_bfloat16 = q.new_empty(1, tokens, queries, size), self._is_bfloat16
        rotated, rotation = 0, _NO_ROTATION
        if cos is not None and sin is not None:
            if cos.dtype not in _DTYPES or sin.dtype != cos.dtype:
                cos, sin = cos.float(), sin.float()
            rotated, is_narrow = cos.shape[2], cos.dtype == torch.bfloat16
            rotation = cos.data_ptr(), is_narrow, *cos.stride(), sin.data_ptr(), is_narrow, *sin.stride()
        call = _CALL.pack(
            *self._places, out.data_ptr(), positions.data_ptr(), positions.stride()[1], tokens, rotated,
            q.data_ptr(), is_bfloat16, *q.stride()[1:],
            k.data_ptr(), is_bfloat16, *k.stride()[1:],
            v.data_ptr(), is_bfloat16, *v.stride()[1:],
            *rotation,
        )  # fmt: skip
        if self._run(self._heads[layer], call):
            raise MemoryError(NO_SCRATCH)
        return out


def _library() -> ctypes.CDLL | None:
    with compiling:
        return _load(native.instruction_set())


@cache
def _load(target: native.InstructionSet) -> ctypes.CDLL | None:
    try:
        return opened(_SOURCE, target, {"run_step": 2})
    except native.NativeError:  # The layers' kernels warn of it.
        return None
