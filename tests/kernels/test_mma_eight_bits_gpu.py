"""The 2:4 and dense kernels in eight bits on a GPU, against exact arithmetic.

The tests named `test_small_*` are quick enough for compute-sanitizer.
"""

import itertools

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits, eight_bit_call
from gpus import capability, skip_without_fp8
from hypothesis import given, settings
from layer_cases import Case, cases

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.mma import choice, family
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
    (Case((1, 1224), (150, 1224), bias=True, **TOKENS), Types("fp8", sample_scales="one")),
    (Case((13, 1064), (200, 1064), **TOKENS, **FUSED), Types("int8-weights", torch.bfloat16)),
]
LARGE_CASES = [
    (Case((61, 128, 29, 28), (264, 128, 3, 3), SAME, **LAST, **FUSED), Types(sample_scales="one")),
    (Case((33, 64, 56, 55), (256, 64, 1, 1), **ADDED), BYTES),
    (Case((32, 256, 28, 28), (512, 256, 1, 1), Convolution((2, 2)), **LAST, **FUSED), BYTES),
    (
        Case((9001, 1088), (1000, 1088), residual="standard", **TOKENS),
        Types("fp8", torch.bfloat16, sample_scales="each"),
    ),
    (Case((9, 192, 30, 30), (144, 192, 3, 3), SAME, **ADDED), Types("fp8", rounds_output=True)),
    (Case((4001, 512), (528, 512), bias=True, residual="standard", activation="gelu", **TOKENS), BYTES),
    (Case((40, 128, 20, 20), (128, 128, 3, 3), SAME, **ADDED), Types(rounds_residual=True)),
    (Case((5, 80, 23, 17), (144, 80, 2, 4), Convolution((3, 2), (0, 3), (1, 2)), **LAST), Types()),
    (Case((3, 384, 9, 9), (256, 192, 3, 3), SAME._replace(groups=2), **LAST), BYTES),
    (Case((2, 64, 3, 300), (64, 64, 3, 3), SAME, pool=Pool(2, 2, 0), **LAST, **FUSED), BYTES),
    (Case((16, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), layout="standard"), BYTES),
    (Case((50, 64, 21, 19), (144, 64, 3, 3), SAME, **ADDED), Types("int8-weights")),
]


@pytest.fixture(autouse=True)
def _every_config(monkeypatch):
    """Each is compiled only where it is checked."""
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_MOST_SLOWDOWN", torch.inf)
    monkeypatch.setattr(family, "compile_for_every_size", lambda *_: None)
    caches = (choice.able_configs, choice.streaming_configs, choice.ranked_configs)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.fixture
def as_on_ada(monkeypatch):
    monkeypatch.setattr(choice, "_warpgroup_can_run", lambda *_: False)


def mask_of(case, pattern):
    weight = torch.randn(case.weight, device="cuda")
    return torch.ones_like(weight) if pattern == "dense" else zs.mask(weight, pattern)


def check(case, pattern, types, **options):
    check_eight_bits(KERNELS[pattern], case, mask_of(case, pattern), pattern, types, "cuda", **options)


def check_some(case, pattern, types, one_in):
    """Compiling takes most of the time, so the cases share out the configurations."""
    wanted = itertools.cycle([True] + [False] * (one_in - 1))
    check(case, pattern, types, wanted=lambda _: next(wanted))


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(("case", "types"), SMALL_CASES)
def test_small_layers_match_exactly(case, types, pattern):
    is_thorough = pattern == "2:4" and len(case.x) == 4
    check_some(case, pattern, types, 1 if is_thorough else 3)


@pytest.mark.usefixtures("as_on_ada")
@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(("case", "types"), SMALL_CASES[1:])
def test_small_layers_match_exactly_as_on_ada(case, types, pattern):
    check_some(case, pattern, types, 1 if types.precision == "int8" else 3)


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(
    ("tokens", "rows", "types"),
    [(1, 4096, Types("fp8", sample_scales="one")), (19, 208, FLOATS), (7, 208, Types("int8-weights"))],
)
def test_few_tokens_in_clusters_match_exactly(tokens, rows, types, pattern):
    if capability() != (9, 0):
        pytest.skip("only Hopper has clusters")
    case = Case((tokens, 2368), (rows, 2368), residual="standard", **TOKENS, **FUSED)
    check(case, pattern, types, wanted=lambda config: config.splits > 1)


@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize(("case", "types"), LARGE_CASES)
def test_large_layers(case, types, pattern):
    check_some(case, pattern, types, 5)


@pytest.mark.usefixtures("as_on_ada")
@pytest.mark.parametrize(
    ("pattern", "types"), [("2:4", FLOATS), ("64:2:8", FLOATS), ("dense", BYTES._replace(precision="fp8"))]
)
@settings(max_examples=20)
@given(cases())
def test_any_layer_matches_exactly(pattern, types, case):
    check(case, pattern, types, wanted=lambda config: config.gathers or config.rows == 32)


@pytest.mark.parametrize(
    ("types", "on_ada"),
    [(Types(sample_scales="each"), True), (Types("fp8", rounds_output=True, sample_scales="each"), False)],
)
def test_a_sample_scale_of_nan_spoils_its_own_sample_alone(types, on_ada, request):
    if on_ada:
        request.getfixturevalue("as_on_ada")
    if types.precision == "fp8":
        skip_without_fp8()
    case = Case((40, 128), (64, 128), **TOKENS, **FUSED)
    operation, x, weight, epilogue, exact = eight_bit_call(case, mask_of(case, "2:4"), "2:4", types, "cuda")
    epilogue.scales.sample[7] = torch.nan
    problem, kernel = describe(operation, x, weight, epilogue), FAMILIES["two_four"]
    y = x.new_empty(exact.shape, dtype=problem.output_dtype)
    kernel.prepare(problem, weight, kernel.configs(problem, weight)[0])(x, epilogue, y)
    assert torch.equal(y.float().isnan(), epilogue.scales.sample.isnan()[:, None].expand(y.shape))
