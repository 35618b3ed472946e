"""The CPU kernels against dense results, with every instruction set that this machine can stand in for."""

import platform
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cpu_cases import against_a_wall, masks, three_eager_threads
from eight_bit_cases import Types, check_eight_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import (
    ACTIVATIONS,
    CPU_ACTIVATIONS,
    INPUT_LAYOUTS,
    Case,
    cases,
    check_family,
    in_layout,
)

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.cpu import choice, library, tiling
from zeroskip._kernels.cpu.channels_last import Depthwise, Direct
from zeroskip._kernels.cpu.slices import slicings
from zeroskip._kernels.problem import Convolution, Epilogue, Pool
from zeroskip._ops.plain_linear import plain_linear
from zeroskip._runtime import native

# Each can run those after it. NEON's vectors and registers need no flag, so any machine builds that code.
X86 = [native.AVX512, native.AVX2, native.BASELINE]
OWN = native.instruction_set()
TARGETS = [*(X86[X86.index(OWN) :] if OWN in X86 else []), native.NEON]


@pytest.fixture(autouse=True)
def _needs_a_compiler():
    if reason := library.why_unavailable():
        if "no C compiler" in reason:
            pytest.skip(reason)
        pytest.fail(reason)


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request, monkeypatch):
    machine = "arm64" if request.param == native.NEON else "x86_64"
    with monkeypatch.context() as patch:
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param.name.replace("-", ""))
        native.instruction_set.cache_clear()
        assert native.instruction_set() == request.param
    yield request.param
    native.instruction_set.cache_clear()


@pytest.fixture
def _three_eager_threads():
    with three_eager_threads():
        yield


def check(case, mask, pattern=None, dtype=torch.float32, integers=True):
    check_family("cpu", case, mask, pattern, dtype, "cpu", integers=integers)


def sparse_integers(*shape, density=0.3):
    return torch.randint(-2, 3, shape).float() * (torch.rand(shape) < density)


@settings(max_examples=60)
@given(cases(), st.data())
def test_any_layer(target, case, data):
    check(case, data.draw(masks(case.weight)))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("zeros", [0.5, 0.97])
def test_a_weight_is_arranged_a_few_rows_at_a_time(monkeypatch, tokens, zeros):
    monkeypatch.setattr("zeroskip._kernels.cpu.slices._WEIGHTS_AT_ONCE", 5000)
    check(Case((tokens, 700), (150, 700), layout="standard"), torch.rand(150, 700) > zeros)


@settings(max_examples=60)
@given(cases(), st.data())
def test_any_tiling(target, case, data):
    rows = data.draw(st.sampled_from([1, 1, 2, 3, 7]))
    config = tiling.Tiling(
        rows,
        vectors=data.draw(st.integers(1, tiling.MOST_VECTORS // rows)),
        slicing=data.draw(st.sampled_from(slicings())),
        panel_bytes=data.draw(st.sampled_from([1, 4000, 10**5])),
        chunk_rows=data.draw(st.sampled_from([16, 64])),
        sums_bytes=data.draw(st.sampled_from([1, 10**6])),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FAMILIES["cpu"], "configs", lambda *_: [config])
        check(case, data.draw(masks(case.weight)))


@settings(max_examples=30)
@given(cases(), st.sampled_from([1, 7, 200, 900, 7000]), st.integers(1, 70), st.data())
def test_one_token(target, case, features, rows, data):
    case = replace(case, x=(1, features), weight=(rows, features), pool=None, output_layout=None)
    check(case, data.draw(masks(case.weight)))


@settings(max_examples=20)
@given(
    cases(),
    st.sampled_from(["2:4", "dense"]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.int8]),
    st.tuples(st.sampled_from([1, 1, 2, 3, 4, 7, 16]), st.sampled_from([4, 36, 200]), st.integers(1, 90)),
    st.booleans(),
)
def test_a_few_tokens(target, case, pattern, dtype, sizes, on_threads):
    tokens, features, rows = sizes
    tokens, features = (tokens, features - 1) if pattern == "dense" else (min(tokens, 8), features)
    case = replace(case, x=(tokens, features), weight=(rows, features), pool=None, output_layout=None)
    case = replace(case, layout="feature_major" if case.layout == "feature_major" else "standard")
    case = replace(case, residual=case.residual and case.layout)
    mask = torch.ones(case.weight) if pattern == "dense" else zs.mask(torch.randn(case.weight), pattern)
    with pytest.MonkeyPatch.context() as patch, three_eager_threads() if on_threads else nullcontext():
        patch.setattr(choice, "_for_any_weight", lambda *_: [])
        if dtype == torch.int8:
            check_eight_bits("cpu", case, mask, pattern, Types("int8-weights", torch.float32), "cpu")
        else:
            check(case, mask, pattern, dtype)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_plain_weight_is_read_where_it_lies(dtype, at_end):
    tensors = sparse_integers(1, 2, 45), sparse_integers(37, 45), sparse_integers(37)
    x, weight, bias = (against_a_wall(each.to(dtype), at_end) for each in tensors)
    for own in (x, x.mT.contiguous().mT, x.repeat(9, 1, 1)):
        assert torch.equal(plain_linear(own, weight, bias), F.linear(own, weight, bias))
        weight.data.neg_()


@pytest.mark.usefixtures("_three_eager_threads")
@settings(max_examples=25)
@given(cases(), st.data())
def test_any_layer_on_several_threads(case, data):
    check(case, data.draw(masks(case.weight)))


@pytest.mark.parametrize(
    ("x", "weight", "convolution", "pool"),
    [
        ((1, 3, 64, 64), (32, 3, 7, 7), Convolution((2, 2), (3, 3)), Pool(3, 2, 1)),
        ((1, 48, 56, 56), (24, 48, 3, 3), Convolution(padding=(1, 1)), None),
        ((1, 40, 28, 28), (40, 40, 3, 3), Convolution((2, 2), (1, 1)), None),
        ((1, 700, 14, 14), (130, 700, 1, 1), Convolution(), None),
        ((1, 96, 14, 14), (80, 96, 1, 1), Convolution((2, 2)), None),
        ((1, 200, 7, 7), (70, 200, 3, 3), Convolution(padding=(1, 1)), None),
        ((2, 24, 19, 19), (24, 1, 5, 5), Convolution(padding=(2, 2), groups=24), Pool(2, 2, 0)),
        ((1, 3, 48, 48), (40, 3, 16, 16), Convolution((16, 16)), None),
        ((1, 4, 3, 3), (8, 4, 3, 3), Convolution(padding=(20, 20), dilation=(9, 9)), None),
    ],
)
@pytest.mark.parametrize("layout", ["standard", "channels_last"])
def test_layers_of_real_networks(target, x, weight, convolution, pool, layout):
    case = Case(x, weight, convolution, layout, bias=True, residual=layout, activation="relu", pool=pool)
    check(case, torch.rand(weight) < 0.2)


@pytest.mark.parametrize(
    "pattern", ["unstructured", "vector:2", "vector:8", "shuffled:16", "block:4", "2:4", "16:2:8", "dense"]
)
@pytest.mark.parametrize("tokens", [1, 50])
def test_every_format(pattern, tokens):
    case = Case((tokens, 64), (48, 64), layout="standard", bias=True)
    sparsity = None if pattern in ("2:4", "16:2:8") else 0.75
    mask = torch.ones(48, 64) if pattern == "dense" else zs.mask(torch.randn(48, 64), pattern, sparsity)
    check(case, mask, pattern)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", CPU_ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "layout"), [(1, "standard"), (40, "standard"), (40, "feature_major")])
def test_real_numbers(dtype, activation, tokens, layout):
    case = Case((tokens, 96), (72, 96), layout=layout, bias=True, residual=layout, activation=activation)
    for kernel in ("cpu", "dense"):
        check_family(kernel, case, torch.rand(case.weight) < 0.3, None, dtype, "cpu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(target, activation):
    sizes = torch.cat([torch.linspace(0, 12, 500), torch.logspace(-30, 38, 200), torch.tensor([torch.nan])])
    x = torch.cat([sizes, -sizes])[:, None]
    y = zs.linear(x, zs.pack(torch.ones(1, 1)), kernel="cpu", activation=activation)
    exact = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(y, exact, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("layout", ["standard", "channels_last", "feature_major"])
def test_nan_passes_relu_and_the_pool(layout):
    x, weight = torch.randn(2, 1, 20, 20), torch.ones(20, 1, 1, 1)
    x[0, 0, 3, 17] = torch.nan
    y = zs.conv2d(x, zs.pack(weight), kernel="cpu", activation="relu", max_pool=2, layout=layout)
    torch.testing.assert_close(y, F.max_pool2d(F.conv2d(x, weight).relu(), 2), equal_nan=True)


def test_pruned_weights_are_skipped():
    x, weight = sparse_integers(40, 64, density=1), sparse_integers(30, 64, density=0.1)
    weight[:, ::3] = 0
    expected = F.linear(x, weight)
    x[:, ::3] = torch.nan
    assert torch.equal(zs.linear(x, zs.pack(weight), kernel="cpu"), expected)


@pytest.mark.parametrize("x", [(1, 30), (20, 30), (2, 5, 6, 6)])
def test_a_weight_of_zeros(x):
    case = Case(x, (9, x[1], *(3, 3)[: len(x) - 2]), bias=True, residual="standard")
    check(case, torch.zeros(case.weight))


def test_expanded_tensors():
    x, weight = sparse_integers(1, 6, 1, 20).expand(3, 6, 9, 20), sparse_integers(20, 6, 3, 3)
    residual = sparse_integers(20, 1, 1).expand(3, 20, 7, 18)
    y = zs.conv2d(x, zs.pack(weight), kernel="cpu", residual=residual)
    assert torch.equal(y, F.conv2d(x, weight) + residual)


@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_more_columns_than_an_index_counts(target, monkeypatch, tokens):
    monkeypatch.setattr(choice, "_l1_bytes", lambda: 2**24)
    case = Case((tokens, 2**16 + 40 if tokens < 300 else 12_000), (), layout="standard")
    case = replace(case, weight=(4, case.x[1]))
    check(case, torch.rand(case.weight) < 0.99)


@st.composite
def channels_last_cases(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    filters, stride, dilation = draw(st.integers(16, 40)), pair(1, 3), draw(st.sampled_from([1, 1, 1, 2]))
    taps = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 3, 5, 5, 7]))
    image = [dilation * (k - 1) + 1 + extra for k, extra in zip(taps, pair(0, 20), strict=True)]
    groups = draw(st.sampled_from([1, filters]))
    channels = draw(st.integers(1, 5)) if groups == 1 else 1
    return Case(
        (draw(st.integers(6, 7) if groups == 1 else st.integers(1, 2)), channels * groups, *image),
        (filters, channels, *taps),
        Convolution(stride, pair(0, 3), (dilation, dilation), groups),
        draw(st.sampled_from(INPUT_LAYOUTS)) if groups == 1 else "channels_last",
        "channels_last",
        bias=draw(st.booleans()),
        scale=draw(st.booleans()),
        residual=draw(st.sampled_from([None, "channels_last"])),
        activation=draw(st.sampled_from([None, "relu", "relu6"])),
        pool=draw(st.sampled_from([None, None, Pool(2, 2, 1)])),
    )


@settings(max_examples=60)
@given(channels_last_cases())
def test_channels_in_the_lanes(target, case):
    wanted = Depthwise() if case.convolution.groups > 1 else Direct()
    check_family(
        "cpu",
        case,
        torch.ones(case.weight),
        "dense",
        torch.float32,
        "cpu",
        wanted=lambda config: config == wanted,
        integers=True,
    )


@pytest.mark.parametrize("layout", ["channels_last", "standard"])
@pytest.mark.parametrize("image", [(2, 3), (7, 7), (11, 13)])
def test_a_large_weight_meets_several_tiles_at_a_time(target, image, layout):
    convolution = Convolution(padding=(1, 1))
    case = Case(
        (1, 99, *image), (90, 99, 3, 3), convolution, layout, "channels_last", True, True, "channels_last"
    )
    options = {"wanted": lambda config: config == Direct(), "integers": True}
    check_family("cpu", case, torch.ones(case.weight), "dense", torch.float32, "cpu", **options)


@settings(max_examples=40)
@given(cases() | channels_last_cases(), st.booleans(), st.data())
def test_nothing_outside_the_tensors_is_touched(target, case, at_end, data):
    prepare = FAMILIES["cpu"].prepare

    def prepare_walled(*arguments):
        def step(x, epilogue, y):
            x, *others, walled_y = (
                each if each is None else against_a_wall(each, at_end) for each in (x, *epilogue[:3], y)
            )
            prepare(*arguments)(x, Epilogue(*others), walled_y)
            y.copy_(walled_y)

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FAMILIES["cpu"], "prepare", prepare_walled)
        check(case, data.draw(masks(case.weight)))


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_result_does_not_depend_on_the_threads(request, tokens):
    x, weight = torch.randn(tokens, 300), torch.randn(200, 300) * (torch.rand(200, 300) < 0.3)
    alone = zs.linear(x, zs.pack(weight), kernel="cpu")
    request.getfixturevalue("_three_eager_threads")
    assert torch.equal(zs.linear(x, zs.pack(weight), kernel="cpu"), alone)


def test_python_threads_share_a_weight():
    weight = sparse_integers(40, 16, 3, 3)
    packed = zs.pack(weight)
    inputs = [in_layout(sparse_integers(2, 16, 9 + i % 3, 30), "standard") for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: zs.conv2d(x, packed, kernel="cpu"), inputs))
    assert all(torch.equal(y, F.conv2d(x, weight)) for x, y in zip(inputs, results, strict=True))


def test_float64_is_refused_and_runs_dense():
    x, weight = torch.randn(5, 8).double(), sparse_integers(6, 8).double()
    with pytest.raises(zs.ZeroskipError, match="computes in float32"):
        zs.linear(x, zs.pack(weight), kernel="cpu")
    torch.testing.assert_close(zs.linear(x, zs.pack(weight)), F.linear(x, weight))
