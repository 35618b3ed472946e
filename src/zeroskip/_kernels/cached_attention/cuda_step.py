"""Launches step.cu."""

import math
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._kernels.cached_attention.storage import MOST_SEQUENCES, Heads, Operands
from zeroskip._kernels.cuda import variant_for
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.launch import Launch

_SOURCE = Path(__file__).with_name("step.cu")
_WARPS, _MOST_TEAMS = 8, 32
_LEAST_TILES = 2
"""A warp gets so many before another team joins in, whose merge takes about as long."""
_PREFETCHED_TILES = 4
"""Of each warp. More slow down a step of many long sequences."""
_NO_ROTATION: tuple[int, ...] = (0,) * 8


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
    launch, record_floats = _plan(heads, q.shape[2], rotated, has_wide_angles, q.dtype, q.device, gpu)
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
    tokens: int,
    rotated: int,
    has_wide_angles: bool,
    dtype: torch.dtype,
    device: torch.device,
    gpu: Gpu,
) -> tuple[Launch, int]:
    """The launch, and the floats of its records."""
    group, spans = heads.queries // heads.keys, math.ceil(heads.size / 64)
    rows = min(group, 8 if spans <= 2 else 4)  # The pieces must fit in 48 kB.
    units = tokens * heads.keys * math.ceil(group / rows)
    cluster, teams = _teams(units, gpu)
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
        WARPS=_WARPS,
        CLUSTER=cluster,
    )
    counts = heads.reach, MOST_SEQUENCES, teams, _LEAST_TILES, _PREFETCHED_TILES
    blocks, record = units * teams * cluster, rows * 4 // cluster * (4 * spans + 1) | 1
    launch = Launch(
        variant,
        device,
        blocks=blocks,
        threads=32 * _WARPS,
        pointers=27,
        fixed=lay_out(float(heads.scale), float(heads.softcap or 0), *counts),
        cluster=cluster,
    )
    return launch, 4 * record * blocks if teams > 1 else 0


def _teams(units: int, gpu: Gpu) -> tuple[int, int]:
    """The blocks of a team, and the teams of a unit. Each block has a multiprocessor to itself."""
    # A cluster lies within one group of multiprocessors, so those of four leave some unused.
    usable = {4: gpu.multiprocessors * 7 // 8, 2: gpu.multiprocessors, 1: gpu.multiprocessors}
    for cluster in (4, 2, 1) if gpu.is_hopper else (1,):
        if teams := usable[cluster] // (units * cluster):
            return cluster, min(teams, _MOST_TEAMS)
    return 1, 1
