"""The epilogue on a CPU, in place: there a temporary costs more than the arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.problem import Epilogue, Problem


def apply_on_cpu(problem: Problem, product: Tensor, epilogue: Epilogue, y: Tensor) -> None:
    """The product is the problem's x, and may be y. It is overwritten."""
    scale, bias, residual, _ = epilogue
    result = problem.x.view(product).to(torch.promote_types(product.dtype, torch.float32))
    if scale is not None:
        result.mul_(scale[:, None, None])
    if bias is not None:
        result.add_(bias[:, None, None])
    if residual is not None and problem.residual is not None:
        result.add_(problem.residual.view(residual))
    if problem.activation in ("gelu", "gelu_tanh"):
        result = F.gelu(result, approximate="none" if problem.activation == "gelu" else "tanh")
    elif problem.activation is not None:
        getattr(F, problem.activation)(result, inplace=True)
    if problem.pool is not None:
        result = F.max_pool2d(result, *problem.pool)
    problem.y.view(y).copy_(result)
