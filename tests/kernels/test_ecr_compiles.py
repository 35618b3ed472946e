"""The kernels that skip zero activations compile, and have a configuration, with no GPU here."""

from dataclasses import replace

import pytest
import torch
from compile_checks import assert_compiles_cleanly
from hypothesis import given, settings
from layer_cases import cases

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.ecr import listed, masked, resident, tiled
from zeroskip._kernels.output_tile import tiled_problem
from zeroskip._kernels.problem import Convolution, Problem
from zeroskip._kernels.scnn.scatter import Scatter
from zeroskip._kernels.staging import buffer
from zeroskip._ops.operation import describe
from zeroskip._ops.tuning import choose
from zeroskip._runtime.gpu import Gpu

T4 = Gpu("T4", (7, 5), 40, 64 * 1024, 4 * 2**20)
TARGETS = [("sm_90a", torch.float32), ("sm_75", torch.float16)]
PATTERNS = {"ecr": "dense", "scnn": "unstructured"}


def conv_problem(dtype):
    place = buffer((1, 64, 14, 14), "standard")
    return Problem(place, place, dtype, torch.device("cpu"), (3, 3), Convolution((1, 1), (1, 1)))


@pytest.mark.parametrize(("architecture", "dtype"), TARGETS)
@pytest.mark.parametrize("shape", listed.SHAPES[::3], ids=str)
def test_listed(shape, architecture, dtype):
    assert_compiles_cleanly(listed.Listed(*shape, 1, 1, 1).variant(conv_problem(dtype)), architecture, "VOTE")


@pytest.mark.parametrize(("architecture", "dtype"), TARGETS)
@pytest.mark.parametrize("shape", masked.SHAPES[:2], ids=str)
def test_masked(shape, architecture, dtype):
    variant = masked.Masked(shape, (1, 1), 1, 1).variant(conv_problem(dtype))
    assert_compiles_cleanly(variant, architecture, "VOTE")


@pytest.mark.parametrize(("architecture", "dtype"), TARGETS)
def test_resident(architecture, dtype):
    variant = resident.Resident(2, 1, 1, 1, 1).variant(conv_problem(dtype))
    assert_compiles_cleanly(variant, architecture, "VOTE")


@pytest.mark.parametrize(
    ("architecture", "dtype", "shape"),
    [("sm_90a", torch.float32, tiled.SHAPES[-1]), ("sm_86", torch.float16, tiled.SHAPES[0])],
)
def test_tiled(architecture, dtype, shape):
    variant = tiled.Tiled(shape, 1, 1, 4, 1, 32).variant(conv_problem(dtype))
    assert_compiles_cleanly(variant, architecture, "HMMA.1688.F32.TF32")


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_float32_reaches_the_tensor_cores_only_where_tf32_is_allowed(monkeypatch, allow_tf32):
    ampere = Gpu("A10", (8, 6), 72, 99 * 1024, 6 * 2**20)
    monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda _: ampere)
    problem = replace(conv_problem(torch.float32), allow_tf32=allow_tf32)
    configs = list(tiled.tiled_configs(problem))
    assert bool(configs) == allow_tf32
    assert all(each.shared_bytes(problem) <= ampere.shared_bytes for each in configs)


@pytest.mark.parametrize(("architecture", "dtype"), [*TARGETS, ("sm_80", torch.bfloat16)])
def test_scatter(architecture, dtype):
    variant = Scatter(7, 7, 128, 32, 1, 2).variant(conv_problem(dtype))
    assert_compiles_cleanly(variant, architecture, "ATOMS.ADD")


@pytest.mark.parametrize("kernel", PATTERNS)
@settings(max_examples=25)
@given(cases())
def test_a_small_gpu_has_room_for_any_layer(kernel, case):
    packed = store(torch.randn(case.weight), PATTERNS[kernel])
    problem = describe(case.operation, torch.empty(case.x), packed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zeroskip._kernels.problem.gpu_of", lambda _: T4)
        configs = FAMILIES[kernel].configs(problem, packed)
        assert configs
        assert all(each.shared_bytes(tiled_problem(problem)) <= T4.shared_bytes for each in configs)
        assert {each.cluster for each in configs} == {1}


@pytest.mark.parametrize(("kernel", "pattern"), PATTERNS.items())
def test_they_say_what_they_need_and_run_only_by_name(monkeypatch, kernel, pattern):
    x, weight = torch.zeros(1, 64), torch.randn(64, 64)
    with pytest.raises(zs.ZeroskipError, match=f"pack.*{pattern}"):
        zs.linear(x, zs.pack(weight, "vector:16"), kernel=kernel)
    with pytest.raises(zs.ZeroskipError, match="NVIDIA GPU"):
        zs.linear(x, zs.pack(weight, pattern), kernel=kernel)
    monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda _: T4)
    monkeypatch.setattr("zeroskip._ops.tuning._recall", lambda key: None)
    assert (
        choose(conv_problem(torch.float32), store(torch.randn(64, 64, 3, 3), pattern), None)[0].name != kernel
    )
