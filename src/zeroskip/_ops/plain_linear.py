"""`F.linear` of a weight that is not packed, such as a tied head, for a step of the decode loop on a CPU."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._formats import DenseWeight
from zeroskip._kernels.cpu.few_tokens import FewTokens, Launch, launch_for
from zeroskip._kernels.cpu.library import why_unavailable
from zeroskip._kernels.problem import Epilogue, Problem
from zeroskip._kernels.staging import buffer

_MOST_TOKENS_BESIDE_AMX = 8
"""On more, PyTorch's product in bfloat16 is faster."""


def plain_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without gradients. It reads the weight where it lies, and keeps nothing that an edit could outdate."""
    tensors = [input, weight, *([] if bias is None else [bias])]
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_contiguous() for each in tensors)
    is_usual = weight.shape[1:] == input.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    launch = is_plain and is_usual and _launch(input.shape[:-1].numel(), weight.shape, weight.dtype)
    if not launch:
        return F.linear(input, weight, bias)
    y = input.new_empty((*input.shape[:-1], len(weight)), dtype=torch.float32)
    launch(weight, input.float(), Epilogue(bias=None if bias is None else bias.float()), y)
    return y.to(input.dtype)


@lru_cache(maxsize=256)
def _launch(tokens: int, shape: torch.Size, dtype: torch.dtype) -> Launch | None:
    if (
        dtype == torch.bfloat16
        and tokens > _MOST_TOKENS_BESIDE_AMX
        and torch.cpu.get_capabilities().get("amx_bf16")
    ):
        return None
    y, x = (buffer((tokens, size, 1, 1), "standard") for size in shape)
    problem = Problem(x, y, torch.float32, torch.device("cpu"))
    weight = DenseWeight.from_matrix(torch.empty(shape, dtype=dtype, device="meta"), tuple(shape))
    serves = tokens * shape.numel() and dtype.is_floating_point and FewTokens.fits(problem, weight)
    return launch_for(problem, dtype) if serves and not why_unavailable() else None
