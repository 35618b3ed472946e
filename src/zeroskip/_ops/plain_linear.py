"""`F.linear` of a weight that is not packed, such as a tied head, for a step of the decode loop on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._formats import DenseWeight
from zeroskip._formats.patterns import Pattern
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.cpu.few_tokens import FewTokens
from zeroskip._kernels.problem import Epilogue
from zeroskip._ops.operation import Operation, describe

_OPERATION = Operation(layout="standard")


def plain_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without gradients. It reads the weight where it lies, and keeps nothing that an edit could outdate."""
    tensors = [x := input, weight, *([] if bias is None else [bias])]
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_contiguous() for each in tensors)
    is_usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if is_plain and is_usual and x.numel() and weight.numel():
        stored = DenseWeight(weight.shape, Pattern("dense"), {"values": weight})
        family, epilogue = FAMILIES["cpu"], Epilogue(bias=bias)
        problem = describe(_OPERATION, x, stored, epilogue)
        if FewTokens.fits(problem, stored) and family.refusal(problem, stored) is None:
            y = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device=x.device)
            family.prepare(problem, stored, FewTokens())(x, epilogue, y)
            return y
    return F.linear(x, weight, bias)
