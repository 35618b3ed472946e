"""The 2:4 and dense kernels in eight bits compile, choose and refuse, with no GPU here."""

from dataclasses import replace

import pytest
import torch
from compile_checks import assert_compiles_cleanly
from hypothesis import given, settings
from layer_cases import Case, cases

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.mma import choice
from zeroskip._kernels.mma.direct import Direct
from zeroskip._kernels.mma.tiled import Tiled
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.mma.weight import aligned_values, meta_weight
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.staging import buffer
from zeroskip._model.rounding import FP8, Quantization
from zeroskip._ops.operation import describe
from zeroskip._runtime.gpu import Gpu

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
A10 = Gpu("A10", (8, 6), 72, 99 * 1024, 6 << 20)
INT8, HALF = torch.int8, torch.float16
KERNELS = {"2:4": "two_four", "dense": "dense8"}


def problem(dtype, output_dtype, **options):
    place = buffer((8, 512, 8, 8), "channels_last")
    return Problem(place, place, dtype, torch.device("cpu"), output_dtype=output_dtype, **options)


ADDING = problem(INT8, INT8, has_rounded_residual=True)
ADDING = replace(ADDING, residual=ADDING.y)
WIDENING = problem(HALF, HALF, weight_dtype=INT8)


def rounded(shape, pattern, precision="int8"):
    weight = torch.randn(shape)
    weight = weight if pattern == "dense" else weight * zs.mask(weight, pattern)
    return store(weight, pattern, Quantization.nearest(weight, precision)).rounded


@pytest.fixture
def on(monkeypatch):
    yield lambda gpu: monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda device: gpu)
    choice.able_configs.cache_clear()
    choice.ranked_configs.cache_clear()


@pytest.mark.parametrize(
    ("config", "layer", "architecture", "instruction"),
    [
        (Warpgroup(64, 112, "sliding", alternates=True), ADDING, "sm_90a", "IGMMA.SP"),
        (Warpgroup(64, 64, sparse=False), problem(FP8, torch.float32, sample_scales=8), "sm_90a", "QGMMA"),
        (Warpgroup(64, 16, step_bytes=256), WIDENING, "sm_90a", "HGMMA.SP"),
        (Tiled(64, 64, 32, blocks=2), ADDING, "sm_80", "IMMA.SP"),
        (Warp(16, 8, 1, 1, 4, 2, gathers=True), problem(FP8, HALF), "sm_89", "QMMA.SP"),
        (Direct(16, 8, 8, 1, sparse=False), WIDENING, "sm_80", "HMMA.16816"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_it_compiles_to_its_instruction(on, config, layer, architecture, instruction):
    on(A10)
    assert_compiles_cleanly(config.variants(layer)[0], architecture, instruction)


@pytest.mark.parametrize(("gpu", "pattern"), [(H100, "2:4"), (A10, "dense")], ids=["H100", "A10"])
@settings(max_examples=10)
@given(case=cases(most_rows=40))
def test_any_layer_has_a_configuration(on, gpu, pattern, case):
    on(gpu)
    weight, x = rounded(case.weight, pattern), torch.empty(case.x, dtype=INT8)
    layer = describe(case.operation._replace(float_dtype=HALF), x, weight)
    assert FAMILIES[KERNELS[pattern]].refusal(layer, weight) is None
    assert FAMILIES[KERNELS[pattern]].configs(layer, weight)


@pytest.mark.parametrize(("channels", "step"), [(64, 64), (128, 128), (192, 64), (1088, 128)])
def test_few_channels_take_half_steps(on, channels, step):
    on(H100)
    weight, case = rounded((16, channels), "2:4"), Case((4096, channels), (16, channels))
    layer = describe(case.operation._replace(float_dtype=HALF), torch.empty(case.x, dtype=INT8), weight)
    configs = choice.able_configs(layer, meta_weight(weight))
    assert {each.step_bytes for each in configs if isinstance(each, Warpgroup) and each.width > 32} == {step}


@pytest.mark.parametrize(
    ("precision", "columns", "cause"), [("fp8", 64, "sm_89"), ("int8", 140_000, "32 bits")]
)
def test_a_refusal_names_its_cause(on, precision, columns, cause):
    on(A10)
    weight = rounded((1, columns), "dense", precision)
    assert cause in FAMILIES["dense8"].refusal(problem(weight.dtype, HALF), weight)


@pytest.mark.parametrize(("shape", "is_copied"), [((32, 64), False), ((33, 64), True), ((32, 72), True)])
def test_only_a_weight_of_odd_sizes_is_held_twice(shape, is_copied):
    weight = rounded(shape, "2:4")
    own, values = weight.parts["values"], aligned_values(weight, 16)
    assert (values is not own) == is_copied
    assert torch.equal(values[: len(own), : own.shape[1]], own)
    assert values.count_nonzero() == own.count_nonzero()
