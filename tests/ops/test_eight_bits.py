"""`pack` with a precision, and the calls that take eight bits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import zeroskip as zs

FP8 = torch.float8_e4m3fn
DTYPES = {"int8": torch.int8, "fp8": FP8}
PATTERNS = [("2:4", None), ("shuffled:64", 0.75), ("unstructured", 0.5), ("dense", None)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pruned(shape, pattern="2:4", sparsity=None):
    weight = torch.randn(shape)
    return weight if pattern == "dense" else weight * zs.mask(weight, pattern, sparsity)


def whole_numbers(shape):
    """Each row holds 127, so its scale is one."""
    weight = (pruned(shape) * 30).round().clamp(-127, 127)
    rows = weight.flatten(1)
    return rows.scatter(1, rows.abs().argmax(1, keepdim=True), 127).view(shape)


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize(("pattern", "sparsity"), PATTERNS)
@pytest.mark.parametrize(("precision", "most"), [("int8", 0.015), ("fp8", 0.05), ("int8-weights", 0.01)])
def test_rounds_each_row_and_each_token_by_itself(device, pattern, sparsity, precision, most):
    weight = (pruned((128, 256), pattern, sparsity) * torch.logspace(-3, 3, 128)[:, None]).to(device)
    x = (torch.randn(3, 7, 256) * torch.logspace(-3, 3, 7)[:, None]).to(device)
    packed = zs.pack(weight, precision=precision)
    assert (packed.pattern, packed.precision, packed.dtype) == (pattern, precision, torch.float32)
    assert packed.nbytes < 0.45 * zs.pack(weight).nbytes
    assert not packed.to_dense()[weight == 0].any()
    size = weight.norm(dim=1) * x.norm(dim=-1, keepdim=True)
    assert error(F.linear(x, packed) / size, F.linear(x.double(), weight.double()) / size) < most


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", ["2:4", "dense"])
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_an_int8_weight_alone_is_copied_only_for_many_tokens(pattern, tokens):
    packed = zs.pack(pruned((256, 512), pattern).cuda().half(), pattern, precision="int8-weights")
    x, bias = torch.randn(tokens, 512).cuda().half(), torch.randn(256).cuda().half()
    assert (
        error(F.linear(x, packed, bias), F.linear(x.double(), packed.double().to_dense(), bias.double()))
        < 1e-3
    )
    assert (packed.stored.resident_bytes() > 2 * packed.nbytes) == (tokens == 300)


def test_integers_are_exact(device):
    weight, filters = whole_numbers((48, 512)).to(device), whole_numbers((32, 64, 3, 3)).to(device)
    x, maps = (
        torch.randint(-128, 128, shape, dtype=torch.int8).to(device) for shape in [(9, 512), (2, 128, 6, 5)]
    )
    scales = 2.0 ** torch.arange(9.0, device=device)[:, None]
    y = zs.linear(x, zs.pack(weight.half(), precision="int8"), input_scale=scales, out_dtype=torch.float32)
    assert y.double().equal(F.linear(x.double() * scales, weight.double()))
    packed, exact = (
        zs.pack(filters, precision="int8"),
        F.conv2d(maps.double() / 4, filters.double(), groups=2),
    )
    assert zs.conv2d(maps, packed, groups=2, input_scale=0.25).double().equal(exact)
    halves = torch.tensor([0.25, 0.5], device=device)
    assert zs.conv2d(maps, packed, groups=2, input_scale=halves)[1].double().equal(2 * exact[1])
    assert zs.conv2d(maps / 4, packed, groups=2, input_scale=0.25).double().equal(exact)
    y = zs.conv2d(maps, packed, groups=2, input_scale=0.25, output_scale=64, out_dtype=torch.int8)
    assert y.double().equal((exact / 64).round().clamp(-128, 127))


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("input_scale", [None, 0.05])
def test_nan_reaches_only_its_own_sample(device, precision, input_scale):
    x, maps = torch.randn(5, 64, device=device), torch.randn(3, 64, 4, 4, device=device)
    x[1, 7] = maps[1, 7, 2, 2] = torch.nan
    weight, filters = (zs.pack(pruned(s).to(device), precision=precision) for s in [(32, 64), (32, 64, 3, 3)])
    for y in (
        zs.linear(x, weight, input_scale=input_scale),
        zs.conv2d(maps, filters, input_scale=input_scale),
    ):
        assert y[1].isnan().all()
        assert y[::2].isfinite().all()


@pytest.mark.parametrize(("precision", "limits"), [("int8", (-128, 127)), ("fp8", (-448, 448))])
def test_saturates_beyond_the_range(device, precision, limits):
    x = torch.tensor([[1e6, -1e6, torch.inf, -torch.inf]], device=device)
    y = zs.linear(x, zs.pack(torch.eye(4, device=device), precision=precision), input_scale=1.0)
    torch.testing.assert_close(y.cpu(), torch.tensor([limits[::-1] * 2]).float())


@pytest.mark.parametrize("precision", [None, "int8", "fp8", "int8-weights"])
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_any_weight_takes_any_eight_bit_input(precision, dtype):
    weight, x = pruned((16, 64)), torch.randint(-16, 17, (5, 64)).to(dtype)
    y = zs.linear(
        x, zs.pack(weight, precision=precision), input_scale=torch.tensor(0.5), out_dtype=torch.float64
    )
    assert y.dtype == torch.float64
    assert error(y, F.linear(x.double() / 2, weight.double())) < 0.06


def test_keeps_its_values_through_casts_copies_and_compilers():
    packed, x = zs.pack(pruned((16, 64)), precision="fp8"), torch.randn(5, 64)
    y = zs.linear(x, packed, input_scale=0.5)
    for twin in (packed.bfloat16().float(), copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert zs.linear(x, twin, input_scale=0.5).equal(y)
    call = torch.compile(lambda x, w: zs.linear(x, w, input_scale=0.5), backend="aot_eager", fullgraph=True)
    assert call(x, packed).equal(y)
    assert zs.linear(x[:0], packed).shape == (0, 16)
    with pytest.raises(zs.ZeroskipError, match="no backward"):
        zs.linear(x.requires_grad_(), packed, input_scale=0.5).sum().backward()


@pytest.mark.parametrize(
    ("dtype", "precision", "options", "cause"),
    [
        (torch.int8, "int8", {}, "pass input_scale"),
        (torch.uint8, "int8", {"input_scale": 1}, "uint8"),
        (torch.float32, None, {"input_scale": 1}, "does not round"),
        (torch.float32, "int4", {}, "unknown precision"),
        (torch.int8, "int8", {"input_scale": 0}, "positive"),
        (torch.int8, "int8", {"input_scale": torch.ones(8)}, "each token"),
        (torch.float32, "int8", {"out_dtype": torch.int8}, "output_scale"),
        (torch.float32, "int8", {"out_dtype": "half"}, "out_dtype"),
    ],
)
def test_names_what_is_wrong(dtype, precision, options, cause):
    with pytest.raises(zs.ZeroskipError, match=cause):
        zs.linear(torch.ones(3, 8, dtype=dtype), zs.pack(torch.eye(8), precision=precision), **options)


def test_refuses_a_weight_that_is_not_finite():
    with pytest.raises(zs.ZeroskipError, match="NaN or infinity"):
        zs.pack(torch.eye(4) / 0, precision="int8")
