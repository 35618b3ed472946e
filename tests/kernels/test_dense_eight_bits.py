"""The dense family on eight-bit operands."""

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits
from layer_cases import Case

from zeroskip._kernels.problem import Convolution, Pool

CASES = [
    Case((5, 70), (9, 70), layout="sliced", bias=True),
    Case(
        (3, 6, 7, 8),
        (4, 3, 3, 2),
        Convolution(padding=(1, 0), groups=2),
        scale=True,
        residual="standard",
        activation="relu",
        pool=Pool(2, 2, 1),
    ),
]
TYPES = [
    Types(),
    Types("fp8", torch.float32, True, True, "each"),
    Types("int8", torch.bfloat16, True, False, "one"),
]


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("case", CASES)
def test_is_exact(case, types):
    check_eight_bits("dense", case, torch.rand(case.weight) < 0.5, None, types, "cpu")
