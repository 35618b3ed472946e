"""The vector kernels on a GPU, against PyTorch's dense result in float64."""

import pytest
import torch
import torch.nn.functional as F
from gpus import capability
from hypothesis import given, settings
from layer_cases import ACTIVATIONS, Case, cases, check_family, vector_mask

import zeroskip as zs
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._kernels.vector import choice
from zeroskip._kernels.vector.gathered import gathered_configs

pytestmark = pytest.mark.gpu

LENGTHS = [2, 4, 8, 16, 32, 64, 128]
SMALL_CASES = [
    Case((136, 700), (300, 700), bias=True, residual="feature_major", activation="relu"),
    Case((3, 8, 6, 5), (70, 8, 3, 3), Convolution((1, 1), (1, 1)), layout="channels_last", scale=True),
]
LARGE_CASES = [
    Case((4099, 520), (1000, 520), bias=True, residual="feature_major", activation="relu"),
    Case((1, 4096), (520, 4096), layout="standard", bias=True),
    Case((24, 64, 19, 17), (264, 64, 3, 3), Convolution((1, 1), (1, 1)), scale=True, bias=True),
    Case((16, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), layout="standard"),
    Case((32, 64, 28, 28), (256, 64, 1, 1), scale=True, residual="feature_major", activation="relu"),
    Case((3, 256, 9, 9), (256, 64, 3, 3), Convolution((1, 1), (2, 2), (2, 2), 4), layout="channels_last"),
]


@pytest.fixture(autouse=True)
def _every_configuration(monkeypatch):
    monkeypatch.setattr(choice, "_WORTH_TIMING", torch.inf)
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_ranked", choice._ranked.__wrapped__)


@pytest.fixture
def only_triton(monkeypatch):
    """What a GPU gets where the CUDA kernels cannot serve."""
    monkeypatch.setattr(choice, "_suits_cuda_kernels", lambda problem: False)


def check(case, length, dtype, density=0.3, **options):
    mask = vector_mask(case.weight, length, density, uneven=True)
    check_family(
        "vector" if length >= 16 else "clasp", case, mask, f"shuffled:{length}", dtype, "cuda", **options
    )


@pytest.mark.parametrize("length", [4, 32, 64])
@pytest.mark.parametrize("case", SMALL_CASES)
def test_small_layers_match_exactly(case, length):
    """They reach every kernel, and are quick enough for compute-sanitizer."""
    check(case, length, torch.float16, integers=True)


@pytest.mark.parametrize("length", LENGTHS)
@settings(max_examples=25)
@given(cases())
def test_any_layer_matches_exactly(length, case):
    check(case, length, torch.float16, integers=True)


@pytest.mark.parametrize(("length", "tokens", "density"), [(128, 1, 0.3), (64, 13, 0.3), (128, 27, 0.02)])
def test_few_tokens_in_clusters_match_exactly(length, tokens, density):
    if capability() != (9, 0):
        pytest.skip("only Hopper has clusters")
    case = Case((tokens, 2501), (300, 2501), layout="standard", bias=True, residual="standard", scale=True)
    check(case, length, torch.float16, density, integers=True, wanted=lambda each: "Clustered" in repr(each))


@pytest.mark.parametrize("case", LARGE_CASES)
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_layers(case, length, dtype):
    check(case, length, dtype)


@pytest.mark.usefixtures("only_triton")
@pytest.mark.parametrize(("case", "length"), [*zip(LARGE_CASES, [128, 64, 64, 32, 16, 4], strict=True)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_portable_kernel(case, length, dtype):
    check(case, length, dtype)


@pytest.mark.parametrize("length", [2, 8, 16, 32, 64, 128])
@pytest.mark.parametrize("case", SMALL_CASES)
def test_small_layers_match_exactly_as_on_ampere(case, length, monkeypatch):
    monkeypatch.setattr(choice, "cuda_configs", lambda length, gpu: gathered_configs(length))
    check(case, length, torch.float16, integers=True)


def test_float32_rounds_to_tf32_only_where_pytorch_may(monkeypatch):
    weight = (torch.randn(128, 64, 3, 3) * vector_mask((128, 64, 3, 3), 64, 0.25)).cuda()
    x, packed = torch.randn(8, 64, 12, 12, device="cuda"), zs.pack(weight)
    exact, magnitude = F.conv2d(x.double(), weight.double()), F.conv2d(x.abs(), weight.abs())
    errors = {}
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        errors[allowed] = ((zs.conv2d(x, packed, kernel="vector") - exact).abs() / magnitude).max()
    assert errors[False] < 2**-20 < errors[True] < 2**-9


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    check(
        Case((136, 80), (200, 80), bias=True, residual="feature_major", activation=activation),
        64,
        torch.float16,
    )


@pytest.mark.parametrize("density", [0.0, 2.0])
@pytest.mark.parametrize("length", [8, 64])
def test_empty_and_full_weights(density, length):
    check(Case((520, 96), (192, 96), bias=True), length, torch.float16, density, integers=True)


@pytest.mark.parametrize("length", [16, 32, 64])
def test_a_weight_that_saves_memory_is_held_once(length):
    weight = (torch.randn(4096, 2048) * vector_mask((4096, 2048), length, 0.25)).cuda().half()
    packed = zs.pack(weight)
    packed.stored.saves_memory = True
    for tokens in (1, 64, 4096):
        zs.linear(weight.new_ones(2048, tokens).t(), packed)
    assert packed.stored.resident_bytes() <= 1.2 * weight.nbytes / 4 + 8 * 4096


@pytest.mark.parametrize("length", [16, 64, 128])
@pytest.mark.parametrize(("layout", "activation"), [("feature_major", "relu"), ("standard", None)])
def test_a_fused_pool(length, layout, activation):
    case = Case(
        (24, 20, 13, 18), (200, 20, 3, 3), Convolution((1, 1), (1, 1)), layout, "feature_major",
        scale=True, bias=True, activation=activation, pool=Pool(2, 2, 0),
    )  # fmt: skip
    if capability() != (9, 0):
        pytest.skip("only Hopper's kernel pools")
    check(case, length, torch.float16, integers=True, wanted=lambda config: getattr(config, "pools", False))


def test_a_filter_wider_than_the_cuda_kernels_take():
    check(Case((2, 4, 20, 20), (32, 4, 1, 17), Convolution((1, 1), (0, 8))), 16, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float16, "feature_major"), (torch.float16, "standard"), (torch.float32, "feature_major")],
)
def test_tensors_past_two_billion_elements(dtype, layout):
    tokens = 2**23 + 4096
    if torch.cuda.mem_get_info()[0] < 5 * tokens * 256 * dtype.itemsize:
        pytest.skip("needs more free GPU memory")
    weight = torch.randint(-2, 3, (256, 256)).mul(vector_mask((256, 256), 64, 0.25)).to("cuda", dtype)
    x = torch.empty(tokens, 256, device="cuda", dtype=dtype)
    x = (x if layout == "standard" else x.view(256, tokens).t()).random_(-2, 3)
    y = zs.linear(x, zs.pack(weight), kernel="vector")
    for part in (slice(1000), slice(2**23 - 500, 2**23 + 500), slice(-1000, None)):
        assert torch.equal(y[part].double(), F.linear(x[part].double(), weight.double()))
    del x, y
    torch.cuda.empty_cache()
