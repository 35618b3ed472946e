"""Launches the GPU's kernels, and keeps the tables that they read."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.cached_attention.cuda_step import launch_step
from zeroskip._kernels.cached_attention.storage import (
    LARGEST_HEAD,
    MOST_SEGMENTS,
    MOST_SEQUENCES,
    Heads,
    Operands,
    Segment,
    Storage,
)
from zeroskip._kernels.cuda import DTYPE_CODES, HALF_DTYPES
from zeroskip._kernels.layout import next_power_of_two
from zeroskip._runtime import nvrtc
from zeroskip._runtime.gpu import Gpu, gpu_of
from zeroskip._runtime.triton_support import launcher, why_no_triton

_MOST_STEP_ROWS = 16
_STORED_ELEMENTS = 4096
"""Of one block of `store_prompt`."""


class StepConfig(NamedTuple):
    tile: int
    """The positions of one product."""
    most_splits: int = 32
    merged_elements: int = 8192
    """Of the blocks' results, how many the last block loads at once."""


class PromptConfig(NamedTuple):
    rows: int
    tile: int
    warps: int
    stages: int


def step_config(width: int, dtype: torch.dtype) -> StepConfig:
    """A tile of keys has up to 16 kB, and half of that in float32, whose products take many registers."""
    return StepConfig(min(64, 8192 // width) if dtype.itemsize == 2 else max(16, min(32, 2048 // width)))


def prompt_config(width: int, dtype: torch.dtype, gpu: Gpu) -> PromptConfig:
    """The queries and the stages of keys and values fit in shared memory, of which any GPU has 99 kB."""
    if dtype.itemsize == 4:
        return PromptConfig(32 if width <= 128 else 16, 32 if width <= 64 else 16, 4, 2)
    if width > 128:
        return PromptConfig(64, 32, 4, 2)
    return PromptConfig(128, 64, 8, 3 if width < 128 or gpu.shared_bytes >= 2**17 else 2)


def why_no_kernels(layers: Sequence[Heads], dtype: torch.dtype, device: torch.device) -> str | None:
    gpu = gpu_of(device)
    if gpu is None or gpu.capability < (8, 0):
        return f"attention needs an Ampere or newer NVIDIA GPU (sm_80), not {gpu.name if gpu else device}"
    if dtype not in DTYPE_CODES:
        return f"attention computes in float16, bfloat16 and float32, not in {dtype}"
    if (size := max((heads.size for heads in layers), default=0)) > LARGEST_HEAD:
        return f"attention takes heads of up to {LARGEST_HEAD} features, not {size}"
    return why_no_triton()


class GpuAttention:
    """No argument of a launch depends on the storage's memory or on the segments."""

    def __init__(self, storage: Storage, gpu: Gpu) -> None:
        from zeroskip._kernels.cached_attention import kernels

        self.storage, self._gpu, self._kernels = storage, gpu, kernels
        self._alignment = math.gcd(16, *(heads.size * storage.dtype.itemsize for heads in storage.layers))
        is_served = storage.dtype in HALF_DTYPES and self._alignment == 16
        self._has_cuda_step = is_served and nvrtc.why_unavailable() is None
        self._places = torch.empty(2 + 2 * MOST_SEQUENCES, dtype=torch.int64, device=storage.device)
        self._segments = self._places.new_empty(4, MOST_SEGMENTS)
        # Positions are split only where there are no more units of work than multiprocessors.
        self._arrivals = self._places.new_zeros(gpu.multiprocessors, dtype=torch.int32)
        self.locate()
        self.schedule(())

    def locate(self) -> None:
        storage = self.storage
        rooms = chain.from_iterable(zip(storage.firsts, storage.lengths, strict=True))
        _upload(self._places, [storage.memory.data_ptr(), storage.slots, *rooms])

    def schedule(self, segments: Sequence[Segment]) -> None:
        counts = [each.count for each in segments]
        slots = [self.storage.firsts[each.sequence] for each in segments]
        firsts = list(accumulate(counts, initial=0))[:-1]
        _upload(self._segments, [firsts, counts, slots, [each.start for each in segments]])

    def prompt(self, layer: int, operands: Operands) -> Tensor:
        heads, tokens = self.storage.layers[layer], operands[0].shape[2]
        given = self._arguments(layer, operands)
        given |= {"segments": self._segments, "tokens": tokens, "SEGMENTS": MOST_SEGMENTS}
        rows = min(64, _STORED_ELEMENTS // given["WIDTH"])
        grid = math.ceil(tokens / rows), heads.keys + heads.queries
        self._launch(self._kernels.store_prompt, grid, given, ROWS=rows)
        config = prompt_config(given["WIDTH"], self.storage.dtype, self._gpu)
        # Each segment may end in a block that is not full.
        blocks = tokens * given["GROUP"] // config.rows + min(tokens, MOST_SEGMENTS)
        self._launch(
            self._kernels.attend_prompt,
            (blocks * heads.keys,),
            given,
            HAS_WINDOW=heads.window is not None,
            ROWS=config.rows,
            TILE=config.tile,
            num_warps=config.warps,
            num_stages=config.stages,
        )
        return given["out"]

    def step(self, layer: int, positions: Tensor, operands: Operands) -> Tensor:
        heads, given = self.storage.layers[layer], self._arguments(layer, operands)
        if self._has_cuda_step:
            tables = self._places, given["offset"], self._arrivals
            launch_step(heads, self._gpu, given["out"], positions, operands, *tables)
            return given["out"]
        config, width = step_config(given["WIDTH"], self.storage.dtype), given["WIDTH"]
        rows = min(next_power_of_two(given["GROUP"]), _MOST_STEP_ROWS)
        units = positions.shape[1] * heads.keys * math.ceil(given["GROUP"] / rows)
        splits = max(1, min(2 * self._gpu.multiprocessors // units, config.most_splits))
        partial_rows = units * splits * rows if splits > 1 else 1
        self._launch(
            self._kernels.step,
            (units, splits),
            given,
            positions=positions,
            position_stride=positions.stride(1),
            partials=positions.new_empty(partial_rows, width, dtype=torch.float32),
            logarithms=positions.new_empty(partial_rows, dtype=torch.float32),
            arrivals=self._arrivals,
            SEQUENCES=MOST_SEQUENCES,
            ROWS=rows,
            TILE=config.tile,
            MERGED=min(config.merged_elements // (rows * width), config.most_splits),
            num_stages=2,
        )
        return given["out"]

    def _arguments(self, layer: int, operands: Operands) -> dict[str, Any]:
        """Those that the kernels share."""
        heads, (q, k, v, cos, sin) = self.storage.layers[layer], operands
        rotation = None if cos is None or sin is None else (cos, *cos.stride()[1:], sin, *sin.stride()[1:])
        return {
            "out": q.new_empty(1, q.shape[2], heads.queries, heads.size),
            "q": q,
            "q_strides": q.stride()[1:],
            "k": k,
            "k_strides": k.stride()[1:],
            "v": v,
            "v_strides": v.stride()[1:],
            "rotation": rotation,
            "places": self._places,
            "offset": self.storage.offsets[layer],
            "window": heads.reach,
            "scale": float(heads.scale),
            "SOFTCAP": heads.softcap,
            "KEYS": heads.keys,
            "GROUP": heads.queries // heads.keys,
            "SIZE": heads.size,
            "WIDTH": max(16, next_power_of_two(heads.size)),
            "ALIGNMENT": self._alignment,
            "ROTATED": 0 if cos is None else cos.shape[2],
            "PRECISION": "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        }

    def _launch(self, kernel: Any, grid: tuple[int, ...], shared: dict[str, Any], **own: Any) -> None:
        launch = launcher(kernel, grid, self._gpu)
        with torch.cuda.device(self._places.get_device()):
            launch(**{name: shared[name] for name in kernel.arg_names if name in shared}, **own)


def _upload(table: Tensor, rows: list[Any]) -> None:
    """Zeros fill each row. PyTorch reuses pinned memory only once the copy from it has ended."""
    staged = torch.zeros(table.shape, dtype=table.dtype, device="cpu", pin_memory=table.is_cuda)
    given = torch.tensor(rows, dtype=table.dtype, device="cpu")
    staged[..., : given.shape[-1]] = given
    table.copy_(staged, non_blocking=True)
