"""The 2:4 kernels on a GPU, against PyTorch's dense result in float64.

The tests named `test_small_*` reach every path, and are quick enough for compute-sanitizer.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from layer_cases import ACTIVATIONS, Case, assert_as_accurate, cases, check_family

import zeroskip as zs
from zeroskip._kernels.mma import choice
from zeroskip._kernels.mma.direct import Direct
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.problem import Convolution, Pool

pytestmark = pytest.mark.gpu

SAME = Convolution((1, 1), (1, 1))
LAST = {"layout": "channels_last"}
FUSED = {"scale": True, "bias": True, "activation": "relu"}

SMALL_CASES = [
    (Case((1, 200), (150, 200), layout="standard", bias=True), "2:4"),
    (Case((19, 1160), (150, 1160), layout="standard", residual="standard", **FUSED), "2:4"),
    (Case((301, 136), (264, 136), layout="standard", residual="standard", **FUSED), "2:4"),
    (Case((3, 64, 9, 11), (264, 64, 3, 3), SAME, residual="channels_last", **LAST, **FUSED), "2:4"),
    (Case((304, 264), (300, 264), residual="feature_major", **FUSED), "256:2:8"),
    (Case((8, 20, 5, 6), (72, 20, 3, 3), SAME), "32:2:10"),
    (Case((2, 72, 7, 9), (136, 72, 3, 3), SAME, **LAST), "2:4"),
    (
        Case(
            (139, 1160),
            (131, 1160),
            layout="standard",
            output_layout="feature_major",
            residual="feature_major",
        ),
        "2:4",
    ),
]
LARGE_CASES = [
    (Case((5001, 520), (1001, 520), layout="standard", residual="standard", **FUSED), "2:4"),
    (Case((5001, 520), (1000, 520), layout="standard", output_layout="feature_major"), "2:4"),
    (Case((5000, 520), (1000, 520), output_layout="standard", residual="standard"), "256:2:8"),
    (Case((4099, 1000), (1000, 1000), residual="feature_major", **FUSED), "128:2:10"),
    (Case((13, 4096), (520, 4096), layout="standard", bias=True), "2:4"),
    (Case((1, 4096), (520, 4096), layout="standard"), "16:2:8"),
    (Case((600, 8192), (4104, 8192), layout="standard"), "2:4"),
    (Case((31, 128, 29, 28), (264, 128, 3, 3), SAME, residual="channels_last", **LAST, **FUSED), "2:4"),
    (Case((2, 64, 3, 300), (64, 64, 3, 3), SAME, pool=Pool(2, 2, 0), **LAST, **FUSED), "2:4"),
    (Case((70, 64, 9, 1), (64, 64, 5, 3), Convolution((2, 1), (3, 1), (2, 1)), **LAST), "2:4"),
    (Case((5, 64, 23, 17), (136, 64, 2, 4), Convolution((3, 2), (0, 3), (1, 2)), **LAST), "2:4"),
    (Case((9, 72, 28, 28), (256, 72, 1, 1), Convolution((2, 2)), **LAST, **FUSED), "2:4"),
    (Case((3, 256, 9, 9), (256, 128, 3, 3), Convolution((1, 1), (1, 1), (1, 1), 2), **LAST), "2:4"),
    (Case((8, 128, 9, 9), (128, 32, 3, 3), Convolution((1, 1), (2, 2), (2, 2), 4)), "16:2:8"),
    (Case((16, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), layout="standard"), "2:4"),
    (Case((24, 64, 19, 17), (264, 64, 3, 3), SAME, **FUSED), "128:2:8"),
    (Case((12, 288, 17, 17), (328, 288, 3, 3), SAME, **LAST, **FUSED), "2:4"),
    (Case((261, 5632), (1608, 5632), layout="standard", residual="standard", **FUSED), "2:4"),
]


@pytest.fixture(autouse=True)
def _nothing_remembered():
    """A remembered choice would hide what the fixtures below change, and outlast them."""
    caches = (choice.able_configs, choice.streaming_configs, choice.ranked_configs)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.fixture
def every_config(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_MOST_SLOWDOWN", torch.inf)


@pytest.fixture
def as_on_ampere(monkeypatch):
    monkeypatch.setattr(choice, "_warpgroup_can_run", lambda *_: False)


def check(case, pattern, dtype=torch.float16, **options):
    mask = zs.mask(torch.randn(case.weight, device="cuda"), pattern)
    check_family("two_four", case, mask, pattern, dtype, "cuda", **options)


@pytest.mark.usefixtures("every_config")
@pytest.mark.parametrize(("case", "pattern"), SMALL_CASES)
def test_small_layers_match_exactly(case, pattern):
    check(case, pattern, integers=True)


@pytest.mark.usefixtures("every_config")
@pytest.mark.parametrize("pattern", ["2:4", "64:2:8", "16:2:5", "2:2:8"])
@settings(max_examples=30)
@given(cases())
def test_any_layer_matches_exactly(pattern, case):
    check(case, pattern, integers=True)


@pytest.mark.usefixtures("every_config")
@pytest.mark.parametrize(("case", "pattern"), LARGE_CASES)
def test_large_layers(case, pattern):
    check(case, pattern)


@pytest.mark.parametrize(("case", "pattern"), [LARGE_CASES[i] for i in (0, 3, 4, 7)])
def test_bfloat16(case, pattern):
    check(case, pattern, torch.bfloat16)


@pytest.mark.usefixtures("as_on_ampere", "every_config")
@pytest.mark.parametrize(("case", "pattern"), SMALL_CASES[2:])
def test_small_layers_match_exactly_as_on_ampere(case, pattern):
    check(case, pattern, integers=True, wanted=lambda config: not isinstance(config, Direct))


@pytest.mark.usefixtures("as_on_ampere")
@pytest.mark.parametrize(("case", "pattern"), [LARGE_CASES[i] for i in (0, 3, 4, 7)])
def test_the_choice_on_ampere(case, pattern):
    def is_for_ampere(config):
        return not isinstance(config, Warpgroup) or pytest.fail(str(config))

    check(case, pattern, torch.bfloat16, wanted=is_for_ampere)


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[2:])
def test_activations(activation):
    case = Case(
        (136, 80), (200, 80), layout="standard", bias=True, residual="standard", activation=activation
    )
    check(case, "2:4")


def test_a_filter_too_wide_is_refused_and_runs_dense():
    weight = torch.randn(32, 4, 1, 17, device="cuda").half()
    weight *= zs.mask(weight, "2:4")
    x, packed = torch.randn(2, 4, 20, 20, device="cuda").half(), zs.pack(weight)
    with pytest.raises(zs.ZeroskipError, match="15 x 15"):
        zs.conv2d(x, packed, kernel="two_four")
    assert_as_accurate(zs.conv2d(x, packed), F.conv2d(x.double(), weight.double()), F.conv2d(x, weight))


def test_a_filter_that_saves_memory_is_held_once():
    weight = torch.randn(256, 288, 3, 3, device="cuda").half()
    weight *= zs.mask(weight, "2:4")
    x, packed = torch.randn(8, 17, 17, 288, device="cuda").half().permute(0, 3, 1, 2), zs.pack(weight)
    packed.stored.saves_memory = True
    assert_as_accurate(zs.conv2d(x, packed), F.conv2d(x.double(), weight.double()), F.conv2d(x, weight))
    assert packed.stored.resident_bytes() <= 0.58 * weight.nbytes


def test_the_weight_is_held_once():
    weight = torch.randn(256, 256, device="cuda").half()
    packed = zs.pack(weight * zs.mask(weight, "2:4"))
    for tokens in (1, 64, 4096):
        zs.linear(weight.new_ones(tokens, 256), packed)
    assert packed.stored.resident_bytes() <= 0.58 * weight.nbytes


@pytest.mark.parametrize("on_ampere", [False, True])
@pytest.mark.parametrize(("pattern", "layout"), [("2:4", "standard"), ("128:2:8", "feature_major")])
def test_tensors_past_two_billion_elements(pattern, layout, on_ampere, request):
    tokens = 2**23 + 4096
    if torch.cuda.mem_get_info()[0] < 6 * tokens * 256:
        pytest.skip("needs more free GPU memory")
    if on_ampere:
        request.getfixturevalue("as_on_ampere")
    weight = torch.randint(-2, 3, (256, 256)).mul(zs.mask(torch.randn(256, 256), pattern)).cuda().half()
    x = weight.new_empty(tokens, 256)
    x = (x if layout == "standard" else x.view(256, tokens).t()).random_(-2, 3)
    y = zs.linear(x, zs.pack(weight, pattern), kernel="two_four")
    for part in (slice(1000), slice(2**23 - 500, 2**23 + 500), slice(-1000, None)):
        assert torch.equal(y[part].double(), F.linear(x[part].double(), weight.double()))
    del x, y
    torch.cuda.empty_cache()
