"""Microseconds of Llama-3-8B's norm and gate in bfloat16, ours and as PyTorch's ops, in a CUDA graph.

python benchmarks/norms_and_gates.py
"""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from zeroskip._bench.environment import device_name
from zeroskip._kernels.tokenwise.rows import Formula, Rounding
from zeroskip._model.rounding import FP8
from zeroskip._ops.rounding import round_eagerly
from zeroskip._ops.tokenwise import rounded_tokenwise, tokenwise
from zeroskip._runtime import timer

GPU, DTYPE, ROUNDING = torch.device("cuda", 0), torch.bfloat16, Rounding(FP8, False, "standard")


def written_norm(x, _, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rounded(y, weight):
    return round_eagerly(y, weight.inner_input_scales, *ROUNDING, True)


def show(formula, written, width):
    weight = SimpleNamespace(inner_input_scales=torch.ones(width, device=GPU))
    gain = nn.Parameter(torch.ones(width, device=GPU, dtype=DTYPE), requires_grad=False)
    pairs = {
        "": (tokenwise(formula), written),
        " to fp8": (
            partial(rounded_tokenwise(formula, ROUNDING, rounded, False), weight),
            lambda *operands: rounded(written(*operands), weight),
        ),
    }
    for name, pair in pairs.items():
        cells = []
        for tokens in (1, 16, 2048):
            # A few tokens come from the cache, as they do in a model.
            copies = timer.copies_to_overflow_cache(2 * tokens * width, GPU) if tokens > 16 else 1
            inputs = torch.randn(copies, 2, tokens, width, device=GPU, dtype=DTYPE)
            operands = [(x, y, None) if formula.kind == "gate" else (x, None, gain) for x, y in inputs]
            times = [timer.microseconds([partial(call, *each) for each in operands], GPU) for call in pair]
            cells.append(f"{times[0]:.1f} / {times[1]:.1f}")
        print(f"| {formula.kind} of {width}{name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    print(f"{device_name(GPU)}: ours / PyTorch's ops at 1, 16 and 2048 tokens")
    show(Formula("rms_norm", DTYPE, epsilon=1e-5), written_norm, 4096)
    show(Formula("gate", DTYPE, "silu"), lambda a, b, _: F.silu(a) * b, 14336)
