"""An unstructured weight whose columns are ordered so that it is 2:4."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, check_family
from unstructured_cases import uneven_mask

from zeroskip._formats import store
from zeroskip._kernels import split
from zeroskip._kernels.problem import Convolution
from zeroskip._kernels.split.regrouped import regrouped

FUSED = {"scale": True, "bias": True, "activation": "relu"}


@pytest.fixture
def every_config(monkeypatch):
    monkeypatch.setattr(split, "_MOST_CONFIGS", None)
    monkeypatch.setattr(split, "_WORTH_TIMING", torch.inf)


@pytest.mark.parametrize("shape", [(70, 300), (9, 30), (12, 7, 3, 2), (1, 1)])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_nothing_is_lost(shape, density):
    weight = torch.randn(shape) * uneven_mask(shape, density)
    assert torch.equal(regrouped(store(weight, "unstructured"), 64).to_dense(), weight)


@pytest.mark.parametrize(("density", "length", "most"), [(0.1, 256, 1), (0.2, 128, 1), (0.01, 64, 0.55)])
def test_a_sparse_weight_takes_no_more_columns_than_it_has(density, length, most):
    weight = store((torch.rand(256, 1024) < density).half(), "unstructured")
    assert 4 * regrouped(weight, length).quads <= most * 1024


def check(case, mask, dtype=torch.half, **options):
    check_family("split", case, mask, "unstructured", dtype, "cuda", **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("every_config")
def test_small_layers_match_exactly():
    case = Case(
        (8, 50, 5, 6), (264, 50, 3, 3), Convolution((1, 1), (1, 1)), residual="feature_major", **FUSED
    )
    check(case, torch.rand(case.weight) < 0.15, integers=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("every_config")
@settings(max_examples=25)
@given(cases(), st.sampled_from([0, 0.1, 0.3, 1]))
def test_any_layer_matches_exactly(case, density):
    check(case, uneven_mask(case.weight, density), integers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case((2001, 1024), (1000, 1024), layout="standard", residual="standard", **FUSED),
        Case((30, 256, 7, 7), (512, 256, 3, 3), Convolution((1, 1), (1, 1)), layout="channels_last"),
    ],
)
def test_many_positions(case, dtype):
    check(case, torch.rand(case.weight) < 0.1, dtype)
