"""LayerNorm that reads feature-major tokens, so that a transformer need not convert them first."""

import math
from pathlib import Path

import torch

from zeroskip._kernels.cuda import HALF_DTYPES, MOST_POSITIONS, variant_for
from zeroskip._kernels.layout import ALIGNMENT, round_up
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import Long, lay_out
from zeroskip._runtime.gpu import gpu_of
from zeroskip._runtime.launch import Launch

_SOURCE = Path(__file__).with_name("layer_norm.cu")

_MOST_FEATURES = 2048
# Up to here a block has the threads for four runs of tokens.
_NARROW_FEATURES = 1024


def can_normalize(features: int, dtype: torch.dtype, device: torch.device) -> bool:
    gpu = gpu_of(device)
    fits = dtype in HALF_DTYPES and features % ALIGNMENT == 0 and 0 < features <= _MOST_FEATURES
    return fits and gpu is not None and gpu.capability >= (8, 0) and nvrtc.why_unavailable() is None


def layer_norm_variant(dtype: torch.dtype, runs: int) -> nvrtc.Variant:
    return variant_for(_SOURCE, dtype, None, RUNS=runs)


def prepare_layer_norm(
    tokens: int,
    features: int,
    pitches: tuple[int, int],
    epsilon: float,
    dtype: torch.dtype,
    device: torch.device,
) -> Launch | None:
    """Takes the aligned addresses of x, weight, bias and y. None unless x's rows are aligned runs of tokens.

    `pitches` are the elements from one feature to the next in x and in y, which is 1 for a standard y.
    """
    if not can_normalize(features, dtype, device) or not ALIGNMENT <= tokens <= MOST_POSITIONS:
        return None
    if pitches[0] % ALIGNMENT:
        return None
    runs = 4 if features <= _NARROW_FEATURES else 2
    return Launch(
        layer_norm_variant(dtype, runs),
        device,
        blocks=math.ceil(tokens / (runs * ALIGNMENT)),
        threads=round_up(runs * features // ALIGNMENT, 32),
        pointers=4,
        fixed=lay_out(*map(Long, pitches), tokens, features, float(epsilon)),
    )
