"""The kernels for unstructured weights, as "tetris" runs them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, check_family, in_layout
from torch import nn
from unstructured_cases import DTYPES, check_every_variant, uneven_mask

import zeroskip as zs
from zeroskip._kernels.problem import Convolution, Pool

pytestmark = pytest.mark.gpu

SAME = Convolution((1, 1), (1, 1))
LAYERS = {
    "whole cells": Case((8, 72, 9, 10), (70, 72, 3, 3), SAME, bias=True, residual="feature_major"),
    "one image": Case((1, 130, 7, 7), (33, 130, 3, 3), SAME, "standard", scale=True, activation="relu"),
    "strided": Case(
        (3, 6, 17, 15), (9, 2, 3, 2), Convolution((2, 3), (2, 1), (3, 2), 3), "sliced", bias=True
    ),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_variant_matches_exactly(name, dtype):
    check_every_variant("tetris", LAYERS[name], 0.1, dtype)


@settings(max_examples=40)
@given(cases().filter(lambda case: len(case.x) == 4), st.sampled_from(DTYPES), st.sampled_from([0.05, 0.4]))
def test_any_layer(case, dtype, density):
    check_family("tetris", case, uneven_mask(case.weight, density), "unstructured", dtype, "cuda")


@pytest.mark.parametrize("density", [0, 1])
def test_an_empty_and_a_full_weight(density):
    check_every_variant("tetris", LAYERS["whole cells"], density, torch.float32)


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), "standard", pool=Pool(3, 2, 1)),
        Case((4, 48, 20, 20), (48, 1, 31, 31), Convolution((1, 1), (15, 15), groups=48), activation="gelu"),
        Case((1, 40, 33, 33), (24, 40, 3, 3), Convolution((1, 1), (12, 12), (12, 12)), "channels_last"),
        Case((32, 256, 14, 14), (256, 256, 3, 3), SAME, activation="silu"),
    ],
    ids=["stem", "wide depthwise", "dilated", "large"],
)
def test_float32_is_as_accurate_as_cudnn(case):
    check_family("tetris", case, uneven_mask(case.weight, 0.1), "unstructured", torch.float32, "cuda")


def test_a_long_filter_rounds_less_than_one_chain_of_sums():
    """One chain of these 576 products would be off by 3.6 times the epsilon."""
    weight = torch.randn(128, 128, 3, 3, device="cuda") * (torch.rand(128, 128, 3, 3, device="cuda") < 0.5)
    x = in_layout(torch.randn(32, 128, 28, 28, device="cuda"), "feature_major")
    y = zs.conv2d(x, zs.pack(weight, "unstructured"), padding=1, kernel="tetris")
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    assert (y - exact).norm() < 2 * torch.finfo().eps * exact.norm()


def test_a_nan_stays_in_its_own_sample():
    weight = zs.pack(torch.randn(32, 16, 3, 3) * uneven_mask((32, 16, 3, 3), 0.2), "unstructured").to("cuda")
    x = torch.randn(8, 16, 6, 6, device="cuda")
    x[3] = torch.nan
    spoilt = zs.conv2d(x, weight, padding=1, kernel="tetris").isnan().flatten(1).any(1)
    assert spoilt.tolist() == [sample == 3 for sample in range(8)]


def test_a_model_runs_on_it_before_and_after_a_file(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(512, 512, 3, padding=1), nn.BatchNorm2d(512), nn.ReLU()).eval()

    model, x = build().cuda().requires_grad_(False), torch.randn(1, 512, 7, 7, device="cuda")
    model[0].weight.mul_(zs.mask(model[0].weight, "unstructured", 0.95))
    fast = zs.accelerate(model, x, goal="memory")
    zs.save(fast, tmp_path / "model.safetensors")
    for each in (fast, zs.load(tmp_path / "model.safetensors", build, device="cuda")):
        assert zs.explain(each).layers[0].kernel == "tetris"
        torch.testing.assert_close(each(x), model(x), atol=1e-5, rtol=1e-4)
