"""An unstructured weight as a 2:4 part and a remainder."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, check_family
from unstructured_cases import uneven_mask

from zeroskip._formats import store
from zeroskip._kernels.split import split_weight


@pytest.mark.parametrize("shape", [(40, 64), (9, 30), (12, 7, 3, 2)])
@pytest.mark.parametrize("density", [0.3, 1])
def test_nothing_is_lost_and_the_remainder_is_as_small_as_can_be(shape, density):
    weight = torch.randn(shape) * uneven_mask(shape, density)
    packed = store(weight, "unstructured")
    main, remainder = split_weight(packed)
    assert str(main.pattern) == "2:4"
    assert torch.equal(main.to_dense() + remainder.to_dense(), weight)
    surplus = sum(int(((run != 0).sum(1) - 2).clamp(min=0).sum()) for run in weight.split(4, dim=1))
    assert remainder.to_dense().count_nonzero() == surplus
    assert packed.resident_bytes() == packed.nbytes + main.nbytes + remainder.nbytes


@pytest.mark.gpu
@settings(max_examples=25)
@given(cases(), st.sampled_from([0, 0.1, 0.3]))
def test_any_layer_matches_exactly(case, density):
    check_family(
        "split", case, uneven_mask(case.weight, density), "unstructured", torch.half, "cuda", integers=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_tokens(dtype):
    case = Case(
        (2000, 1024), (1024, 1024), layout="standard", bias=True, residual="standard", activation="relu"
    )
    check_family("split", case, torch.rand(case.weight) < 0.1, "unstructured", dtype, "cuda")
