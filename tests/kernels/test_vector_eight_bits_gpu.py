"""The vector kernels in eight bits on a GPU, against exact arithmetic."""

import itertools

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits, eight_bit_call
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, vector_mask

from zeroskip._kernels import FAMILIES, vector
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._kernels.vector import choice
from zeroskip._ops.operation import describe, output_strides

pytestmark = pytest.mark.gpu

PADDED = Convolution((1, 1), (1, 1))
ALL_INT8 = Types("int8", torch.float32, rounds_output=True, rounds_residual=True)
EPILOGUE = {"scale": True, "bias": True, "residual": "feature_major", "activation": "relu"}
CASES = {
    "tokens": Case((1043, 700), (300, 700), **EPILOGUE),
    "many tiles": Case((32, 64, 56, 28), (256, 64, 1, 1), **EPILOGUE),
    "runs of 16": Case((16, 72, 9, 7), (136, 72, 3, 3), PADDED, **EPILOGUE),
    "runs of 8": Case((24, 40, 9, 9), (136, 40, 3, 3), Convolution((2, 2), (1, 1)), **EPILOGUE),
    "odd batch": Case((3, 40, 8, 6), (70, 40, 3, 3), PADDED, **EPILOGUE),
    "groups": Case((16, 128, 5, 5), (192, 64, 3, 3), Convolution((1, 1), (2, 2), (2, 2), 2), **EPILOGUE),
}


@pytest.fixture(autouse=True)
def _every_configuration(monkeypatch):
    monkeypatch.setattr(choice, "_WORTH_TIMING", torch.inf)
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_ranked", choice._ranked.__wrapped__)
    monkeypatch.setattr(vector, "_compile_ahead", lambda problem, weight: None)


def check(case, length, types, density=0.3, every=1):
    """Each mix of types compiles anew, so most tests take only some of the configurations."""
    mask, turns = vector_mask(case.weight, length, density, uneven=True), itertools.count()
    pattern = f"shuffled:{length}"
    check_eight_bits("vector", case, mask, pattern, types, "cuda", wanted=lambda _: next(turns) % every == 0)


@pytest.mark.parametrize("name", CASES)
def test_every_configuration_is_exact(name):
    check(CASES[name], 64, ALL_INT8)


@pytest.mark.parametrize("length", [16, 32, 128])
def test_other_lengths(length):
    check(CASES["runs of 16"], length, ALL_INT8, every=2)


@pytest.mark.parametrize(
    "types",
    [
        Types("int8", torch.float16, sample_scales="each"),
        Types("int8", torch.float32, sample_scales="one"),
        Types("int8", torch.bfloat16, rounds_residual=True, sample_scales="each"),
        Types("int8", torch.float16, rounds_output=True),
        Types("fp8", torch.float32, True, True, "each"),
    ],
    ids=lambda types: "-".join(map(str, types)),
)
def test_mixes_of_types(types):
    for name in ("tokens", "runs of 8", "odd batch"):
        check(CASES[name], 64, types, every=7)


@settings(max_examples=20)
@given(cases(), st.sampled_from([None, "one", "each"]))
def test_any_layer_matches_exactly(case, sample_scales):
    check(case, 64, ALL_INT8._replace(sample_scales=sample_scales), every=16)


@pytest.mark.parametrize(
    "case",
    [
        Case((528, 80), (200, 80), bias=True, residual="feature_major", activation="gelu"),
        Case((16, 20, 12, 10), (200, 20, 3, 3), PADDED, bias=True, activation="relu", pool=Pool(2, 2, 0)),
        Case((24, 40, 5, 5), (64, 40, 1, 1), bias=True),
    ],
    ids=["gelu", "pool", "images as tokens"],
)
def test_epilogues(case):
    check(case, 64, ALL_INT8._replace(sample_scales="each"), every=7)


@pytest.mark.parametrize("density", [0.0, 2.0])
def test_empty_and_full_weights(density):
    check(Case((528, 96), (192, 96), **EPILOGUE), 64, ALL_INT8, density)


@pytest.mark.parametrize("types", [ALL_INT8._replace(sample_scales="each"), Types("fp8", torch.float32)])
def test_the_portable_kernel(monkeypatch, types):
    monkeypatch.setattr(choice, "_suits_cuda_kernels", lambda problem: False)
    check(CASES["runs of 8"], 64, types)


@pytest.mark.parametrize("saves_memory", [False, True])
def test_a_sample_scale_of_nan_spoils_only_its_token(saves_memory):
    case, family = Case((1040, 512), (128, 512), activation="relu"), FAMILIES["vector"]
    mask, types = vector_mask(case.weight, 64, 0.25), Types(sample_scales="each")
    operation, x, weight, epilogue, exact = eight_bit_call(case, mask, "shuffled:64", types, "cuda")
    weight.saves_memory, epilogue.scales.sample[77], exact[77] = saves_memory, torch.nan, torch.nan
    problem = describe(operation, x, weight, epilogue)
    for config in {type(each): each for each in reversed(family.configs(problem, weight))}.values():
        y = x.new_empty_strided(
            exact.shape, output_strides(operation, x, exact.shape), dtype=torch.half
        ).zero_()
        family.prepare(problem, weight, config)(x, epilogue, y)
        torch.testing.assert_close(y, exact.half(), rtol=0, atol=0, equal_nan=True, msg=repr(config))
    assert not saves_memory or weight.resident_bytes() == weight.nbytes
