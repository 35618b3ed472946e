"""Launches step.cu."""

import math
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.cached_attention.storage import MOST_SEQUENCES, Heads, Operands
from zeroskip._kernels.cuda import variant_for
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.launch import Launch

_SOURCE = Path(__file__).with_name("step.cu")
_MOST_TEAMS = 32
_NO_ROTATION: tuple[int, ...] = (0,) * 8


class Config(NamedTuple):
    warps: int = 8
    resident: int = 1
    """The blocks that a multiprocessor should have."""
    fitting: int = 1
    """The blocks that its registers must hold."""
    largest_cluster: int = 4
    least_tiles: int = 4
    """A warp gets so many before another team joins in, whose merge takes about as long."""
    prefetched_tiles: int = 4


class _Plan(NamedTuple):
    launch: Launch
    record_floats: int


def config_for(heads: Heads) -> Config:
    return Config()


def launch_step(
    heads: Heads,
    gpu: Gpu,
    out: Tensor,
    positions: Tensor,
    operands: Operands,
    places: Tensor,
    offset: int,
    arrivals: Tensor,
) -> None:
    q, k, v, cos, sin = operands
    rotation, rotated, has_wide_angles = _NO_ROTATION, 0, False
    if cos is not None and sin is not None:
        if not cos.dtype == sin.dtype == q.dtype:
            cos, sin = cos.float(), sin.float()
        rotation = cos.data_ptr(), *cos.stride(), sin.data_ptr(), *sin.stride()
        rotated, has_wide_angles = cos.shape[2], cos.dtype != q.dtype
    launch, record_floats = _plan(
        heads, config_for(heads), q.shape[2], rotated, has_wide_angles, q.dtype, q.device, gpu
    )
    records = q.new_empty(record_floats, dtype=torch.float32)
    launch(
        out.data_ptr(),
        *(field for each in (q, k, v) for field in (each.data_ptr(), *each.stride()[1:])),
        *rotation,
        positions.data_ptr(),
        positions.stride(1),
        places.data_ptr(),
        offset,
        records.data_ptr(),
        arrivals.data_ptr(),
    )


# Only a launch that has run before may start early, so the layers share theirs.
@lru_cache(maxsize=4096)
def _plan(
    heads: Heads,
    config: Config,
    tokens: int,
    rotated: int,
    has_wide_angles: bool,
    dtype: torch.dtype,
    device: torch.device,
    gpu: Gpu,
) -> _Plan:
    group, spans = heads.queries // heads.keys, math.ceil(heads.size / 64)
    rows = min(group, 8 if spans <= 2 else 4)  # The pieces must fit in 48 kB.
    units = tokens * heads.keys * math.ceil(group / rows)
    blocks_each = max(1, config.resident * gpu.multiprocessors // units)
    largest = min(blocks_each, config.largest_cluster if gpu.is_hopper else 1)
    cluster = 1 << largest.bit_length() - 1
    teams = min(blocks_each // cluster, _MOST_TEAMS)
    variant = variant_for(
        _SOURCE,
        dtype,
        None,
        KEYS=heads.keys,
        GROUP=group,
        SIZE=heads.size,
        HAS_SOFTCAP=heads.softcap is not None,
        ROTATED=rotated,
        WIDE_ANGLES=has_wide_angles,
        ROWS=rows,
        WARPS=config.warps,
        CLUSTER=cluster,
        RESIDENT=config.fitting,
    )
    counts = heads.reach, MOST_SEQUENCES, teams, config.least_tiles, config.prefetched_tiles
    blocks, record = units * teams * cluster, rows * 4 // cluster * (4 * spans + 1) | 1
    launch = Launch(
        variant,
        device,
        blocks=blocks,
        threads=32 * config.warps,
        pointers=27,
        fixed=lay_out(float(heads.scale), float(heads.softcap or 0), *counts),
        cluster=cluster,
    )
    return _Plan(launch, 4 * record * blocks if teams > 1 else 0)
