"""The dense kernel for a model's first convolution."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compile_checks import assert_compiles_cleanly
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import ACTIVATIONS, INPUT_LAYOUTS, Case, check_family

import zeroskip as zs
from zeroskip._kernels.problem import Convolution, Pool, Problem
from zeroskip._kernels.staging import buffer
from zeroskip._kernels.stem.stem import Stem

RESNET = Case(
    (3, 3, 224, 224),
    (64, 3, 7, 7),
    Convolution((2, 2), (3, 3)),
    "standard",
    "channels_last",
    bias=True,
    scale=True,
    activation="relu",
    pool=Pool(3, 2, 1),
)


def check(case, dtype, **options):
    check_family("stem", case, torch.ones(case.weight), "dense", dtype, "cuda", **options)


@st.composite
def stems(draw, channels):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    taps, dilation = pair(1, 7), pair(1, 2)
    image = [d * (k - 1) + 9 + extra for k, d, extra in zip(taps, dilation, pair(0, 70), strict=True)]
    return Case(
        (draw(st.integers(1, 5)), channels, *image),
        (8 * draw(st.integers(1, 32)), channels, *taps),
        Convolution(pair(1, 4), pair(0, 3), dilation),
        layout=draw(st.sampled_from(INPUT_LAYOUTS)),
        output_layout=draw(st.sampled_from(["channels_last"] * 4 + ["standard", "feature_major"])),
        bias=draw(st.booleans()),
        scale=draw(st.booleans()),
        residual=draw(st.sampled_from([None] * 4 + ["standard"])),
        activation=draw(st.sampled_from([None, "relu"])),
        pool=draw(st.sampled_from([None, None, Pool(3, 2, 1), Pool(2, 2, 0), Pool(1, 2, 0), Pool(5, 1, 2)])),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@settings(max_examples=30)
@given(st.data())
def test_small_integers_match_exactly(channels, data):
    check(data.draw(stems(channels)), torch.float16, integers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(dtype, activation):
    check(replace(RESNET, activation=activation), dtype)


@pytest.mark.gpu
def test_a_block_takes_many_tiles():
    check(replace(RESNET, x=(40, 3, 224, 224)), torch.float16, integers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value):
    x, weight = torch.randint(-2, 3, (1, 3, 20, 20)).double(), torch.randint(1, 3, (8, 3, 3, 3)).double()
    x[0, 1, 7, 9] = value
    y = zs.conv2d(
        x.half().cuda().contiguous(memory_format=torch.channels_last),
        zs.pack(weight.half().cuda(), "dense"),
        kernel="stem",
    )
    torch.testing.assert_close(y.double().cpu(), F.conv2d(x, weight), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("shape", "groups"), [((8, 5, 3, 3), 1), ((12, 3, 3, 3), 1), ((8, 2, 3, 3), 2)])
def test_other_layers_are_refused(shape, groups):
    x, weight = torch.randn(1, shape[1] * groups, 9, 9), zs.pack(torch.randn(shape), "dense")
    with pytest.raises(zs.ZeroskipError, match="up to 4 channels"):
        zs.conv2d(x, weight, groups=groups, kernel="stem")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("size", "activation"), [(3, "silu"), (4, "gelu"), (7, "relu"), (7, "gelu")])
def test_it_compiles_without_spills(architecture, size, activation):
    x, y = buffer((1, 3, 9, 9), "standard"), buffer((1, 8, 3, 3), "channels_last")
    problem = Problem(x, y, torch.float16, torch.device("cpu"), (size, size), activation=activation)
    assert_compiles_cleanly(Stem(1, 1).variant(problem), architecture, "HMMA")
