"""The 2:4 and dense kernels in eight bits on a GPU, against exact arithmetic.

The tests named `test_small_*` are quick enough for compute-sanitizer.
"""

import itertools

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits, eight_bit_call
from hypothesis import given, settings
from layer_cases import Case, cases

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.mma import choice, family
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._ops.operation import describe

pytestmark = pytest.mark.gpu

SAME = Convolution((1, 1), (1, 1))
LAST = {"layout": "channels_last"}
TOKENS = {"layout": "standard"}
FUSED = {"scale": True, "bias": True, "activation": "relu"}
ADDED = {"residual": "channels_last", **LAST, **FUSED}
KERNELS = {"2:4": "two_four", "64:2:8": "two_four", "dense": "dense8"}

BYTES = Types("int8", torch.float32, rounds_output=True, rounds_residual=True)
FLOATS = Types("int8", torch.float32, sample_scales="each")

SMALL_CASES = [
    (Case((301, 400), (272, 400), residual="standard", **TOKENS, **FUSED), FLOATS),
    (Case((3, 64, 9, 11), (272, 64, 3, 3), SAME, **ADDED), BYTES._replace(sample_scales="each")),
    (Case((1, 200), (150, 200), bias=True, **TOKENS), Types("fp8", sample_scales="one")),
]
LARGE_CASES = [
    (Case((31, 128, 29, 28), (264, 128, 3, 3), SAME, **LAST, **FUSED), Types(sample_scales="one")),
    (Case((33, 64, 56, 55), (256, 64, 1, 1), **ADDED), BYTES),
    (Case((32, 256, 28, 28), (512, 256, 1, 1), Convolution((2, 2)), **LAST, **FUSED), BYTES),
    (
        Case((5001, 1088), (1000, 1088), residual="standard", **TOKENS),
        Types("fp8", torch.bfloat16, sample_scales="each"),
    ),
    (Case((9, 192, 30, 30), (144, 192, 3, 3), SAME, **ADDED), Types("fp8", rounds_output=True)),
    (Case((4001, 512), (528, 512), bias=True, residual="standard", activation="gelu", **TOKENS), BYTES),
    (Case((40, 128, 20, 20), (128, 128, 3, 3), SAME, **ADDED), Types(rounds_residual=True)),
    (
        Case((5, 80, 23, 17), (144, 80, 2, 4), Convolution((3, 2), (0, 3), (1, 2)), **LAST),
        Types(sample_scales="one"),
    ),
    (Case((3, 384, 9, 9), (256, 192, 3, 3), SAME._replace(groups=2), **LAST), BYTES),
    (Case((2, 64, 3, 300), (64, 64, 3, 3), SAME, pool=Pool(2, 2, 0), **LAST, **FUSED), BYTES),
    (Case((16, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), layout="standard"), BYTES),
]


@pytest.fixture(autouse=True)
def _every_config(monkeypatch):
    """Each is compiled only where it is checked."""
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_MOST_SLOWDOWN", torch.inf)
    monkeypatch.setattr(family, "compile_for_every_size", lambda *_: None)
    choice.ranked_configs.cache_clear()
    yield
    choice.ranked_configs.cache_clear()


def mask_of(case, pattern):
    weight = torch.randn(case.weight, device="cuda")
    return torch.ones_like(weight) if pattern == "dense" else zs.mask(weight, pattern)


def check(case, pattern, types, **options):
    check_eight_bits(KERNELS[pattern], case, mask_of(case, pattern), pattern, types, "cuda", **options)


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(("case", "types"), SMALL_CASES)
def test_small_layers_match_exactly(case, types, pattern):
    check(case, pattern, types)


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(("case", "types"), LARGE_CASES)
def test_large_layers(case, types, pattern):
    """The two patterns share out the configurations."""
    wanted = itertools.cycle([True, pattern == "dense", pattern != "dense"])
    check(case, pattern, types, wanted=lambda _: next(wanted))


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(
    ("case", "floats"),
    [
        (Case((13, 4136), (1000, 4136), **TOKENS, **FUSED), torch.bfloat16),
        (Case((5, 64, 21, 19), (144, 64, 3, 3), SAME, **ADDED), torch.float16),
    ],
)
def test_a_weight_alone_in_int8(case, floats, pattern):
    check(case, pattern, Types("int8-weights", floats))


@pytest.mark.parametrize("pattern", KERNELS)
@pytest.mark.parametrize(
    "types", [FLOATS, BYTES._replace(precision="fp8")], ids=lambda types: types.precision
)
@settings(max_examples=20)
@given(cases())
def test_any_layer_matches_exactly_as_on_ada(pattern, types, case):
    check(case, pattern, types, wanted=lambda config: isinstance(config, Warp) and config.rows <= 64)


@pytest.mark.parametrize(
    "types", [Types(sample_scales="each"), Types("fp8", rounds_output=True, sample_scales="each")]
)
def test_a_sample_scale_of_nan_spoils_its_own_sample_alone(types):
    case = Case((40, 128), (64, 128), **TOKENS, **FUSED)
    operation, x, weight, epilogue, exact = eight_bit_call(case, mask_of(case, "2:4"), "2:4", types, "cuda")
    epilogue.scales.sample[7] = torch.nan
    problem, kernel = describe(operation, x, weight, epilogue), FAMILIES["two_four"]
    for config in {type(each): each for each in kernel.configs(problem, weight)}.values():
        y = x.new_empty(exact.shape, dtype=problem.output_dtype)
        kernel.prepare(problem, weight, config)(x, epilogue, y)
        assert torch.equal(y.float().isnan(), epilogue.scales.sample.isnan()[:, None].expand(y.shape))
