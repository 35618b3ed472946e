"""Sparse weights times sparse activations, on a GPU."""

import random

import activation_cases as shared
import pytest
import torch
from activation_cases import DTYPES, LAYERS, POOLED_LAYERS, assert_convolves, check, convolver, sparse_random
from hypothesis import given, settings
from layer_cases import cases

from zeroskip._kernels import scnn

pytestmark = pytest.mark.gpu


@pytest.fixture
def varied(monkeypatch):
    """Configurations whether or not they would be timed."""

    def some(problem, _):
        return random.Random(0).choices(list(scnn.scatter_configs(problem, 1.0)), k=5)

    monkeypatch.setattr(scnn, "_ranked", some)


@pytest.mark.usefixtures("varied")
@settings(max_examples=30)
@given(cases())
def test_any_layer_matches_exactly(case):
    check("scnn", case, torch.float32, density=0.3, integers=True)


@pytest.mark.usefixtures("varied")
@pytest.mark.parametrize("case", POOLED_LAYERS)
def test_fused_pools_match_exactly(case):
    check("scnn", case, torch.float32, density=0.2, integers=True)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("case", [*LAYERS[:2], LAYERS[4], LAYERS[5], POOLED_LAYERS[2]])
def test_small_layers_match_exactly_in_any_cluster(monkeypatch, case, copies):
    def some(problem, _):
        configs = [each for each in scnn.scatter_configs(problem, 1.0) if each.copies == copies]
        return list({each.cluster: each for each in configs[::-1]}.values())

    monkeypatch.setattr(scnn, "_ranked", some)
    check("scnn", case, torch.float32, density=0.1, integers=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_in_half_precision(value, dtype):
    x, weight = sparse_random((1, 32, 9, 9), 0.5).to(dtype), sparse_random((40, 32, 3, 3), 0.8).to(dtype)
    x[0, 3, 4, 4] = value
    is_reached = torch.zeros(1, 40, 9, 9, dtype=torch.bool, device=shared.DEVICE)
    is_reached[0, :, 3:6, 3:6] = weight[:, 3].flip(1, 2) != 0
    assert torch.equal(~convolver("scnn", weight)(x).isfinite(), is_reached)


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_as_accurate_as_dense(case, dtype):
    check("scnn", case, dtype, density=0.1)


@pytest.mark.usefixtures("varied")
@pytest.mark.parametrize(("density", "input_zeros"), [(0.1, 0.0), (0.1, 1.0), (0.0, 0.5), (1.0, 0.0)])
def test_dense_and_all_zero_operands(density, input_zeros):
    check("scnn", LAYERS[0], torch.float32, density=density, input_zeros=input_zeros, integers=True)


def test_replay_with_new_data():
    shared.check_replay_with_new_data("scnn", sparse_random((96, 128, 3, 3), 0.9))


def test_sums_are_reproducible():
    shared.check_reproducible("scnn", sparse_random((96, 128, 3, 3), 0.9))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite(value):
    shared.check_a_value_that_is_not_finite("scnn", sparse_random((40, 32, 3, 3), 0.8), value)


def test_the_largest_sums_do_not_overflow_fixed_point():
    weight = torch.full((32, 130, 3, 3), 1.75, device=shared.DEVICE)
    x = torch.full((1, 130, 8, 8), -1.9375, device=shared.DEVICE)
    assert_convolves(convolver("scnn", weight)(x), x, weight)


@pytest.mark.parametrize(("input_scale", "weight_scale"), [(1e-33, 1), (1e33, 1), (1, 1e-30), (1e-20, 1e20)])
def test_any_scale(input_scale, weight_scale):
    x = sparse_random((1, 32, 9, 9), 0.5) * input_scale
    weight = sparse_random((40, 32, 3, 3), 0.8) * weight_scale
    assert_convolves(convolver("scnn", weight)(x), x, weight)


@pytest.mark.parametrize("in_weight", [False, True])
def test_an_outlier_that_meets_only_zeros_costs_no_accuracy(in_weight):
    x, weight = sparse_random((1, 32, 9, 9), 0.5), sparse_random((40, 32, 3, 3), 0.8)
    large, zero = (weight, x) if in_weight else (x, weight)
    large[:, 5, 1, 1], zero[:, 5] = 1e6, 0
    assert_convolves(convolver("scnn", weight)(x), x, weight)
