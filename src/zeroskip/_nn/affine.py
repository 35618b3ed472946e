"""BatchNorm in eval mode as a scale and a shift, kept in float32 and never folded into a weight."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Layout, Strided, strides_for
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._nn.changes import Replacements
from zeroskip._ops.compiled import is_traced
from zeroskip._runtime.memory import tensor_maker


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


def normalize(norm: Any, x: Tensor) -> Tensor:
    """The BatchNorm alone, without whatever its class adds to it."""
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)


class Affine:
    """A norm's scale and shift, with the bias of the layer before it taken in."""

    def __init__(self, norm: nn.Module, layer: nn.Module | None = None) -> None:
        self.norm: Any = norm
        self.layer: Any = layer
        self.terms: tuple[Tensor, Tensor] | None = None

    def watch(self) -> None:
        """Computes the terms now, and anew after a state dict is loaded."""
        for module in (self.norm, self.layer):
            if module is not None:
                module.register_load_state_dict_post_hook(self.forget)
        self.on(self.norm.running_var.device)

    def forget(self, *_: object) -> None:
        if self.terms is not None:
            self.terms = None
            Replacements.count += 1

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        terms = self.terms
        if terms is None or terms[0].device != device:
            terms = self._compute()
            if not is_compiling():
                self.forget()
                self.terms = terms
        return terms

    def run(self, x: Tensor, activation: str | None, layout: Layout) -> Tensor:
        """The norm and an activation as one pass over a map."""
        scale, shift = self.on(x.device)
        if is_traced(x) or x.requires_grad or not x.numel():
            return activate(x * scale[:, None, None] + shift[:, None, None], activation).to(x.dtype)
        aligned = x.data_ptr() % 16 == 0
        new_output, step = _prepare(x.shape, x.stride(), aligned, x.dtype, x.device, activation, layout)
        y = new_output()
        step(x, Epilogue(scale, shift), y)
        return y

    def _compute(self) -> tuple[Tensor, Tensor]:
        norm, bias = self.norm, None if self.layer is None else self.layer.bias
        scale = (norm.running_var.float() + norm.eps).rsqrt()
        if norm.weight is not None:
            scale = scale * norm.weight.float()
        shift = ((0 if bias is None else bias.float()) - norm.running_mean.float()) * scale
        if norm.bias is not None:
            shift = shift + norm.bias.float()
        return scale.detach(), shift.detach()


@lru_cache(maxsize=1024)
def _prepare(
    shape: torch.Size,
    strides: tuple[int, ...],
    aligned: bool,
    dtype: torch.dtype,
    device: torch.device,
    activation: str | None,
    layout: Layout,
) -> tuple[Callable[[], Tensor], Step]:
    wanted = strides_for(shape, layout, is_linear=False)
    x, y = Strided.of(shape, strides, aligned), Strided.of(shape, wanted)
    problem = Problem(x, y, dtype, device, has_scale=True, bias_dtype=torch.float32, activation=activation)
    return tensor_maker(shape, wanted, dtype, device), prepare_epilogue(problem)
