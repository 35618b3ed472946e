"""The kernels that skip zero activations of a dense layer, on a GPU."""

import random

import activation_cases as shared
import pytest
import torch
import torch.nn.functional as F
from activation_cases import DEVICE, DTYPES, LAYERS, POOLED_LAYERS, check, sparse_random
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases
from model_cases import dictate_times
from torch import nn

import zeroskip as zs
from zeroskip._bench.timing import float32_precision
from zeroskip._kernels import ecr

pytestmark = pytest.mark.gpu


@pytest.fixture
def every_shape(monkeypatch):
    """Two configurations of each compiled variant, whether or not they would be timed."""

    def some(problem):
        configs = [*ecr.listed_configs(problem), *ecr.masked_configs(problem), *ecr.resident_configs(problem)]
        random.Random(0).shuffle(configs)
        return [
            *{each.shape: each for each in configs}.values(),
            *{each.shape: each for each in configs[::-1]}.values(),
        ]

    monkeypatch.setattr(ecr, "_ranked", some)


@pytest.mark.usefixtures("every_shape")
@settings(max_examples=30)
@given(cases())
def test_any_layer_matches_exactly(case):
    check("ecr", case, torch.float32, integers=True)


@pytest.mark.usefixtures("every_shape")
@pytest.mark.parametrize("case", [*POOLED_LAYERS, *LAYERS[3:5], *LAYERS[6:]])
def test_fused_pools_and_pointwise_layers_match_exactly(case):
    check("ecr", case, torch.float32, integers=True)


@pytest.mark.usefixtures("every_shape")
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_pointwise_layer_in_half_precision(dtype):
    check("ecr", LAYERS[3], dtype)


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_as_accurate_as_dense(case, dtype):
    check("ecr", case, dtype)


@pytest.mark.usefixtures("every_shape")
@pytest.mark.parametrize("input_zeros", [0.0, 1.0])
@pytest.mark.parametrize("case", [LAYERS[0], LAYERS[3]])
def test_dense_and_all_zero_inputs(case, input_zeros):
    check("ecr", case, torch.float32, input_zeros=input_zeros, integers=True)


@pytest.fixture
def tensor_cores(monkeypatch):
    """Allows TF32, and offers one configuration of each shape with a single chunk and one with several."""
    ranked = ecr._ranked

    def some(problem):
        if not (configs := list(ecr.tiled_configs(problem))):  # It has too few positions.
            return ranked(problem)
        random.Random(0).shuffle(configs)
        return list({(each.shape, each.has_chunks(problem)): each for each in configs}.values())

    monkeypatch.setattr(ecr, "_ranked", some)
    with float32_precision(tf32=True):
        yield


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("case", [*LAYERS, *POOLED_LAYERS])
def test_small_layers_on_tensor_cores_match_exactly(case):
    check("ecr", case, torch.float32, input_zeros=0.97, integers=True)


@pytest.mark.usefixtures("tensor_cores")
@settings(max_examples=30)
@given(cases(), st.sampled_from([0.0, 0.9, 1.0]))
def test_any_layer_on_tensor_cores_matches_exactly(case, input_zeros):
    check("ecr", case, torch.float32, input_zeros=input_zeros, integers=True)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("case", LAYERS[:2])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision_on_tensor_cores(case, dtype):
    check("ecr", case, dtype)


@pytest.mark.usefixtures("tensor_cores")
def test_tensor_cores_round_both_operands_to_the_nearest():
    """Truncation would give 1 for both."""
    x = torch.zeros(1, 32, 8, 8, device=DEVICE)
    x[0, 5] = 1 + 3 * 2**-12
    weight = torch.full((32, 32, 1, 1), 1 + 3 * 2**-12, device=DEVICE)
    assert (zs.conv2d(x, zs.pack(weight, "dense"), kernel="ecr") == (1 + 2**-10) ** 2).all()


@pytest.mark.usefixtures("tensor_cores")
def test_tensor_cores_skip_the_channels_that_are_zero_in_a_tile():
    x = torch.randint(1, 3, (2, 70, 14, 14), device=DEVICE).float()
    weight = torch.randint(-2, 3, (40, 70, 3, 3), device=DEVICE).float()
    is_dead = torch.rand(70, 1, 1, device=DEVICE) < 0.5
    x[0] *= ~is_dead
    y = shared.convolver("ecr", weight.masked_fill(is_dead, torch.nan))(x)
    assert torch.equal(y[0].double(), F.conv2d(x.double(), weight.double(), padding=1)[0])
    assert y[1].isnan().all()


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_on_tensor_cores(value):
    x, weight = sparse_random((1, 37, 14, 14), 0.5).round(), sparse_random((40, 37, 3, 3), 0).sign()
    x[0, 0, 5, 6] = value
    wanted = F.conv2d(x.cpu().double(), weight.cpu().double(), padding=1).to(x)
    torch.testing.assert_close(shared.convolver("ecr", weight)(x), wanted, equal_nan=True, atol=0, rtol=0)


def test_a_smooth_activation_and_a_wide_filter():
    case = Case((1, 2, 5, 40), (9, 2, 2, 17), layout="standard", bias=True, activation="gelu")
    check("ecr", case, torch.float16)


def test_replay_with_new_data():
    shared.check_replay_with_new_data("ecr", sparse_random((96, 128, 3, 3), 0))


def test_sums_are_reproducible():
    shared.check_reproducible("ecr", sparse_random((96, 128, 3, 3), 0))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite(value):
    shared.check_a_value_that_is_not_finite("ecr", sparse_random((40, 32, 3, 3), 0), value)


def test_the_weights_of_zero_inputs_are_skipped():
    x, weight = sparse_random((1, 500), 0.5), sparse_random((70, 500), 0)
    poisoned = zs.pack(weight.masked_fill(x == 0, torch.nan), "dense")
    torch.testing.assert_close(
        zs.linear(x, poisoned, kernel="ecr"), F.linear(x, weight), atol=1e-4, rtol=1e-4
    )


def test_accelerate_fuses_a_pool_into_a_dense_layer(monkeypatch):
    def tune(operation, x, *_):
        seen.append((operation.kernel, x))
        return 1.0 if operation.kernel == "ecr" else 100.0

    seen = []
    dictate_times(monkeypatch, tune)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 48, 3), nn.ReLU(), nn.MaxPool2d(2)]
    model, x = nn.Sequential(*layers).to(DEVICE).eval(), torch.randn(1, 3, 20, 20, device=DEVICE)
    fast = zs.accelerate(model, x)
    first, second = zs.explain(fast).layers
    with torch.no_grad():
        hidden = model[:2](x)
        for batch in (x, torch.randn(5, 3, 20, 20, device=DEVICE)):
            torch.testing.assert_close(fast(batch), model(batch), atol=1e-4, rtol=1e-4)
    assert (first.input_zeros, second.kernel, second.fused) == (0, "ecr", ("relu", "max_pool"))
    assert second.input_zeros == pytest.approx(float((hidden == 0).float().mean()), abs=1e-3)
    assert all(torch.allclose(given, hidden, atol=1e-5) for kernel, given in seen if kernel == "ecr")
