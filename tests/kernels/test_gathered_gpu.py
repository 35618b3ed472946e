"""gathered.cu, the "tetris" family's kernel for the sparse tensor cores."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, check_family
from unstructured_cases import uneven_mask

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._kernels.tetris.gathered import Gathered
from zeroskip._kernels.tetris.search import gathered_configs, kernel_problem
from zeroskip._kernels.unstructured.work import Work

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SAME = Convolution((1, 1), (1, 1))
IMAGE = Case((1, 140, 7, 9), (70, 140, 3, 3), SAME, "standard", bias=True, scale=True, residual="sliced")
POINTWISE = Case((1, 72, 6, 6), (40, 72, 1, 1), bias=True, residual="standard", activation="relu")
SMALL = {
    "steps in registers": (IMAGE, Gathered((2, 2), 2, 2, 1, cluster=4)),
    "steps in shared memory": (IMAGE, Gathered((1, 7), 1, 2, 2)),
    "steps in L2, many outputs": (IMAGE, Gathered((2, 4), 2, 4, 2)),
    "stages, some empty": (IMAGE, Gathered((1, 3), 2, 1, 1, cluster=8, stages=2)),
    "uneven shares": (IMAGE, Gathered((1, 7), 1, 4, 1, cluster=3)),
    "channels-last": (
        Case(
            (3, 48, 9, 8), (68, 24, 3, 3), Convolution((2, 1), (1, 2), (1, 2), 2), "channels_last", bias=True
        ),
        Gathered((2, 3), 1, 2, 2, cluster=2),
    ),
    "channels-last in stages": (
        Case((1, 88, 5, 5), (36, 88, 3, 3), SAME, "channels_last", residual="channels_last"),
        Gathered((2, 2), 2, 1, 1, stages=3),
    ),
    "channels-last, odd": (
        Case((2, 21, 6, 5), (35, 21, 3, 3), SAME, "channels_last"),
        Gathered((2, 2), 2, 1, 2),
    ),
    "8 samples": (Case((8, 20, 5, 4), (32, 20, 3, 3), SAME, pool=Pool(2, 2, 0)), Gathered((2, 2), 2, 1, 1)),
    "6 samples": (Case((6, 20, 5, 4), (32, 20, 3, 2), SAME, residual="standard"), Gathered((1, 4), 1, 2, 1)),
    "pointwise": (POINTWISE, Gathered((1, 2), 2, 2, 1, cluster=2)),
    "pointwise to channels-last": (
        replace(POINTWISE, x=(3, 72, 4, 6), layout="standard", output_layout="channels_last"),
        Gathered((1, 4), 1, 1, 2),
    ),
}


def check(case, density, choose, dtype=torch.float16, integers=True):
    """`choose` gives the configurations for what the kernel is given."""

    def configs(problem, weight):
        chosen = choose(kernel_problem(Work.of(problem, weight)))
        return chosen if problem.target.is_hopper else [replace(each, cluster=1) for each in chosen]

    with patch.object(FAMILIES["tetris"], "configs", configs):
        mask = uneven_mask(case.weight, density)
        check_family("tetris", case, mask, "unstructured", dtype, DEVICE, integers=integers)


@pytest.mark.parametrize("name", SMALL)
def test_small_layers_match_exactly(name):
    case, config = SMALL[name]
    check(case, 0.1, lambda problem: [config])


@pytest.mark.parametrize("density", [0, 0.5, 1])
def test_any_share_of_zeros(density):
    check(IMAGE, density, lambda problem: [Gathered((2, 2), 2, 2, 1, cluster=4)])


@settings(max_examples=20)
@given(
    cases().filter(lambda case: len(case.x) == 4),
    st.sampled_from([torch.float16, torch.bfloat16]),
    st.sampled_from([None, "gelu"]),
    st.integers(0, 1000),
)
def test_any_layer_in_any_configuration(case, dtype, activation, seed):
    def choose(problem):
        assume(problem is not None)
        return [random.Random(seed).choice(list(gathered_configs(problem)))]

    check(replace(case, activation=activation or case.activation), 0.15, choose, dtype, integers=False)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 512, 7, 7), (512, 512, 3, 3), SAME, activation="relu", bias=True),
        Case((2, 1024, 14, 14), (256, 1024, 1, 1), layout="channels_last", residual="channels_last"),
    ],
    ids=["3 x 3", "1 x 1"],
)
def test_the_configurations_that_tuning_times(case):
    mask = uneven_mask(case.weight, 0.1)
    check_family(
        "tetris", case, mask, "unstructured", torch.half, DEVICE, wanted=lambda each: type(each) is Gathered
    )


def test_a_nan_reaches_only_the_windows_that_hold_it():
    weight = (torch.randn(64, 64, 3, 3) * uneven_mask((64, 64, 3, 3), 0.1)).half().to(DEVICE)
    x = torch.randn(2, 64, 9, 9, device=DEVICE).half()
    x[1, 5, 0, 4] = x[1, 63, 8, 8] = torch.nan
    with patch.object(FAMILIES["tetris"], "configs", lambda *_: [Gathered((2, 2), 2, 2, 1)]):
        spoilt = zs.conv2d(x, zs.pack(weight, "unstructured"), padding=1, kernel="tetris").isnan()
    nans, kept = x.isnan().float(), (weight != 0).float()
    must, may = (F.conv2d(nans, each, padding=1) > 0.5 for each in (kept, torch.ones_like(kept)))
    assert must.any()
    assert spoilt[must].all()
    assert not spoilt[~may].any()
