"""BatchNorm in eval mode as a float32 scale and shift, for an epilogue."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._kernels.cuda import DTYPE_CODES, variant_for
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import gpu_of
from zeroskip._runtime.launch import Launch

VECTORS = 5
"""Of each norm: its mean, variance, weight and bias, and the bias of the layer before it."""
TERMS_VARIANT = variant_for(Path(__file__).with_name("terms.cu"), torch.float16, None)

_MOST_NORMS = 64


def prepare_terms(
    vectors: Sequence[Tensor | None], epsilons: Sequence[float]
) -> Callable[[Tensor], None] | None:
    """Fills a [2, channels] tensor from the memory of `vectors`. None where the kernel cannot serve."""
    given = [each for each in vectors if each is not None]
    gpu = gpu_of(given[0].device)
    is_plain = all(each.dtype in DTYPE_CODES and each.is_contiguous() and not each.is_neg() for each in given)
    if not is_plain or gpu is None or gpu.capability < (7, 5) or nvrtc.why_unavailable():
        return None
    norms, start = [], 0
    for index, epsilon in enumerate(epsilons):
        own = vectors[VECTORS * index : VECTORS * (index + 1)]
        types = sum(
            DTYPE_CODES[each.dtype] << 2 * place for place, each in enumerate(own) if each is not None
        )
        channels = next(len(each) for each in own if each is not None)
        norms.append(lay_out(*own, channels, start, epsilon, types))
        start += channels
    launches = []
    for first in range(0, len(norms), _MOST_NORMS):
        some = norms[first : first + _MOST_NORMS]
        fixed = b"".join(some).ljust(_MOST_NORMS * len(some[0]), b"\0")
        launches.append(
            Launch(TERMS_VARIANT, given[0].device, blocks=len(some), threads=1024, pointers=2, fixed=fixed)
        )

    def fill(terms: Tensor) -> None:
        for launch in launches:
            launch(terms.data_ptr(), terms.data_ptr() + 4 * start)

    return fill
