"""The dense family on eight-bit operands."""

from dataclasses import replace

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits, eight_bit_call
from hypothesis import given, settings
from layer_cases import Case, cases

from zeroskip._bench.timing import float32_precision
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.dense import eight_bits
from zeroskip._kernels.dense.eight_bits import Float16Convolution, Widened
from zeroskip._kernels.problem import Convolution, Epilogue, Scales
from zeroskip._model.rounding import Quantization
from zeroskip._ops.operation import describe, output_shape

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = [
    Types(),
    Types("fp8", torch.float32, True, True, "each"),
    Types("int8", torch.bfloat16, True, False, "one"),
]


def is_exact(config):
    return config != Float16Convolution()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("types", TYPES)
@settings(max_examples=12)
@given(cases(most_rows=20))
def test_any_layer(device, types, case):
    check_eight_bits("dense", case, torch.rand(case.weight) < 0.5, None, types, device, wanted=is_exact)


@pytest.mark.gpu
@pytest.mark.parametrize("types", [*TYPES, Types("fp8"), Types("fp8", torch.bfloat16, sample_scales="each")])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 64), (48, 64), layout="standard"),
        Case((37, 208), (144, 208), layout="standard", bias=True),
        Case((301, 1040), (16, 1040), layout="sliced", output_layout="standard"),
        Case((40, 64), (32, 64), residual="standard", scale=True, activation="relu"),
        Case((3, 32, 5, 7), (16, 32, 1, 1), layout="channels_last", bias=True),
        Case((3, 16, 9, 7), (32, 16, 3, 3), Convolution((2, 1), (1, 2), (1, 2)), layout="standard"),
        Case((2, 4, 8, 8), (16, 4, 2, 2), Convolution((2, 2)), layout="channels_last"),
    ],
)
def test_the_libraries_products(case, types):
    check_eight_bits("dense", case, torch.ones(case.weight), "dense", types, "cuda")


def at_the_limit(case, device, floats):
    """A call whose sums are nearly as large as they can be, and their exact values."""
    weight, x = torch.randint(120, 128, case.weight), torch.randint(-128, -120, case.x)
    ones = torch.ones(max(case.weight))
    packed = store(weight.float(), "dense", Quantization("int8", ones[: len(weight)], ones[: case.weight[1]]))
    exact = x @ weight.t() if x.ndim == 2 else torch.conv2d(x, weight, None, *case.convolution)
    x, weight = x.to(device, torch.int8), packed.to(device).rounded
    epilogue = Epilogue(scales=Scales(ones[: case.weight[0]].to(device) / 256))
    operation = case.operation._replace(float_dtype=floats)
    y = x.new_empty(output_shape(operation, x, weight.shape), dtype=floats)
    return describe(operation, x, weight, epilogue), weight, (x, epilogue, y), exact.double() / 256


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case",
    [
        Case((3, 9008), (16, 9008)),
        Case((1, 150_000), (2, 150_000)),
        Case((3, 512, 4, 4), (4, 256, 3, 3), Convolution(padding=(1, 1), groups=2)),
    ],
)
def test_large_sums_are_rounded_only_once(device, case, monkeypatch):
    monkeypatch.setattr(eight_bits, "_MOST_LOWERED_ELEMENTS", 150_000)
    problem, weight, call, exact = at_the_limit(case, device, torch.float32)
    for config in FAMILIES["dense"].configs(problem, weight):
        with torch.autocast(device), float32_precision(tf32=True):
            FAMILIES["dense"].prepare(problem, weight, config)(*call)
        assert torch.equal(call[2].cpu(), exact.float()), config


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("width", [1, 8, 32])
def test_groups_in_float16_neither_overflow_nor_lose_more_than_its_rounding(precision, width):
    case = Case((2, 64, 9, 9), (64, width, 3, 3), Convolution(padding=(1, 1), groups=64 // width), "standard")
    if precision == "int8":
        problem, weight, call, exact = at_the_limit(case, "cuda", torch.float16)
    else:
        operation, x, weight, epilogue, exact = eight_bit_call(
            case, torch.ones(case.weight), "dense", Types("fp8"), "cuda"
        )
        problem, call = (
            describe(operation, x, weight, epilogue),
            (x, epilogue, torch.empty(case.x).half().cuda()),
        )
    assert FAMILIES["dense"].configs(problem, weight)[0] == Float16Convolution()
    Float16Convolution().prepare(problem, weight)(*call)
    torch.testing.assert_close(call[2].cpu().double(), exact.cpu(), rtol=2**-10, atol=1e-4)


@pytest.mark.parametrize("saves_memory", [False, True])
def test_steps_share_one_widened_weight_unless_memory_counts(saves_memory):
    problem, weight, _, _ = at_the_limit(Case((3, 32), (8, 32)), "cpu", torch.float32)
    weight.saves_memory = saves_memory
    for each in (problem, replace(problem, activation="relu")):
        Widened().prepare(each, weight)
    assert weight.resident_bytes() == weight.nbytes * (1 if saves_memory else 5)
