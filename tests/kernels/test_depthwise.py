"""The dense kernel for depthwise convolutions on a GPU."""

import pytest
import torch
from compile_checks import assert_compiles_cleanly
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import ACTIVATIONS, INPUT_LAYOUTS, Case, check_family

import zeroskip as zs
from zeroskip._kernels.depthwise.depthwise import CONFIGS
from zeroskip._kernels.problem import Convolution, Pool, Problem
from zeroskip._kernels.staging import buffer


def check(case, dtype, **options):
    check_family("depthwise", case, torch.ones(case.weight), "dense", dtype, "cuda", **options)


@st.composite
def layers(draw, size, stride):
    # Each count of channels is compiled apart.
    channels, layouts = draw(st.sampled_from([2, 70])), ["channels_last"] * 3 + list(INPUT_LAYOUTS)
    return Case(
        (draw(st.integers(1, 4)), channels, *(size + draw(st.integers(0, 25)) for _ in range(2))),
        (channels, 1, size, size),
        Convolution((stride, stride), (draw(st.integers(0, 4)), draw(st.integers(0, 4))), groups=channels),
        layout=draw(st.sampled_from(layouts)),
        output_layout=draw(st.sampled_from(layouts[:-1])),
        bias=draw(st.booleans()),
        scale=draw(st.booleans()),
        residual=draw(st.sampled_from([None] * 4 + ["standard"])),
        activation=draw(st.sampled_from([None, "relu"])),
        pool=draw(st.sampled_from([None] * 4 + [Pool(3, 2, 1)])),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
@settings(max_examples=12)
@given(st.data())
def test_small_integers_match_exactly(size, stride, data):
    check(data.draw(layers(size, stride)), torch.float16, integers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(dtype, activation):
    convolution = Convolution(padding=(1, 1), groups=160)
    case = Case(
        (5, 160, 14, 14), (160, 1, 3, 3), convolution, "channels_last", None, True, True, None, activation
    )
    check(case, dtype)


@pytest.mark.parametrize(
    ("shape", "groups", "options"),
    [
        ((8, 2, 3, 3), 4, {}),
        ((16, 1, 3, 3), 8, {}),
        ((7, 1, 3, 3), 7, {}),
        ((8, 1, 3, 5), 8, {}),
        ((8, 1, 3, 3), 8, {"stride": (1, 2)}),
        ((8, 1, 3, 3), 8, {"dilation": 2}),
    ],
)
def test_other_layers_are_refused(shape, groups, options):
    x, weight = torch.randn(1, shape[1] * groups, 9, 9), zs.pack(torch.randn(shape), "dense")
    with pytest.raises(zs.ZeroskipError, match="takes depthwise convolutions"):
        zs.conv2d(x, weight, groups=groups, kernel="depthwise", **options)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2), (7, 1)])
def test_it_compiles_without_spills(architecture, size, stride):
    place, convolution = buffer((8, 96, 14, 14), "channels_last"), Convolution((stride, stride), groups=96)
    problem = Problem(place, place, torch.float16, torch.device("cpu"), (size, size), convolution)
    for config in CONFIGS:
        assert_compiles_cleanly(config.variant(problem), architecture, "FFMA")
