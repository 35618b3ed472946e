"""The GPU as the library sees it, which under ZEROSKIP_ARCH is not as PyTorch does."""

import pytest
import torch

from zeroskip._runtime.gpu import gpu_of


def capability():
    return gpu_of(torch.device("cuda", torch.cuda.current_device())).capability


def skip_without_fp8():
    if capability() < (8, 9):
        pytest.skip("fp8 needs sm_89")
