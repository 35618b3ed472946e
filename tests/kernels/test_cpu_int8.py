"""The CPU kernels for eight bits against exact arithmetic, with each instruction set that the machine has."""

import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from cpu_cases import against_a_wall, masks, three_eager_threads
from eight_bit_cases import Types, check_eight_bits
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layer_cases import CPU_ACTIVATIONS, INPUT_LAYOUTS, Case, cases, in_layout

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.cpu import int8, onednn
from zeroskip._kernels.cpu.int8 import library
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Convolution, Epilogue, Pool, Problem, Scales
from zeroskip._kernels.rounding import prepare_rounding
from zeroskip._kernels.staging import buffer
from zeroskip._model.rounding import Quantization, round_input
from zeroskip._ops import candidates
from zeroskip._runtime import native

OWN = native.instruction_set()
# Plain C stands in for other processors. With VNNI's depth, it checks that arithmetic on any machine.
PLAIN = [native.BASELINE, native.NEON._replace(name="VNNI in plain C", depth=4)]
NARROWER = native.integer_sets(native.AVX2) if OWN == native.AVX512 else ()
TARGETS = list(dict.fromkeys([*native.integer_sets(OWN), *NARROWER, *PLAIN]))

FLOAT32 = Types(floats=torch.float32)
types = st.builds(
    Types,
    floats=st.just(torch.float32),
    rounds_output=st.booleans(),
    rounds_residual=st.booleans(),
    sample_scales=st.sampled_from([None, "one", "each"]),
)


@pytest.fixture(autouse=True)
def _needs_a_compiler(monkeypatch):
    if reason := int8.why_unavailable():
        (pytest.skip if "no C compiler" in reason else pytest.fail)(reason)
    monkeypatch.setattr(int8, "_HOPELESS", math.inf)


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request, monkeypatch):
    monkeypatch.setattr(native, "integer_sets", lambda _: (request.param,))
    assert library.integer_set() == request.param


def check(case, mask, pattern=None, types=FLOAT32, kernel="cpu"):
    check_eight_bits(kernel, case, mask, pattern, types, "cpu")


def pattern_mask(shape, pattern):
    sparsity = None if pattern in ("2:4", "16:2:8") else 0.75
    return torch.ones(shape) if pattern == "dense" else zs.mask(torch.randn(shape), pattern, sparsity)


@settings(max_examples=20)
@given(cases(), types, st.data())
def test_any_layer(target, case, types, data):
    check(case, data.draw(masks(case.weight)), None, types)


@settings(max_examples=12)
@given(cases(), types, st.data())
def test_any_layer_on_several_threads(case, types, data):
    with three_eager_threads():
        check(case, data.draw(masks(case.weight)), None, types)


@pytest.mark.parametrize("pattern", ["2:4", "16:2:8", "shuffled:4", "vector:8", "shuffled:32", "dense"])
def test_every_format(target, pattern):
    for tokens in (1, 71):
        case = Case((tokens, 208), (96, 208), layout="standard", bias=True)
        check(case, pattern_mask(case.weight, pattern), pattern)


@settings(max_examples=15)
@given(
    cases(),
    types,
    st.sampled_from(["2:4", "dense"]),
    st.tuples(st.sampled_from([1, 1, 2, 15]), st.sampled_from([4, 20, 64, 200]), st.integers(1, 300)),
    st.booleans(),
)
def test_a_few_tokens(target, case, types, pattern, sizes, on_threads):
    tokens, features, rows = sizes
    case = replace(case, x=(tokens, features), weight=(rows, features), pool=None, output_layout=None)
    case = replace(case, layout="standard", residual=case.residual and "standard")
    with three_eager_threads() if on_threads else nullcontext():
        check(case, pattern_mask(case.weight, pattern), pattern, types)


def test_one_small_arrangement_serves_any_number_of_tokens():
    weight = torch.randn(512, 512)
    stored = (packed := zs.pack(weight * zs.mask(weight, "2:4"), precision="int8")).stored
    stored.saves_memory = True
    for tokens in (1, 5, 200):
        zs.linear(torch.randn(tokens, 512), packed)
    assert stored.resident_bytes() - stored.nbytes < 0.72 * weight.numel()


@pytest.mark.parametrize(
    ("x", "weight", "convolution", "pool", "pattern"),
    [
        ((1, 3, 40, 40), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), Pool(3, 2, 1), "dense"),
        ((1, 80, 23, 23), (48, 80, 3, 3), Convolution(padding=(1, 1)), None, "2:4"),
        ((1, 64, 23, 23), (320, 64, 1, 1), Convolution(), None, "vector:16"),
        ((2, 72, 9, 9), (72, 1, 3, 3), Convolution(padding=(1, 1), groups=72), None, "dense"),
    ],
)
@pytest.mark.parametrize("layout", ["standard", "channels_last"])
def test_layers_of_real_networks(target, x, weight, convolution, pool, pattern, layout):
    case = Case(x, weight, convolution, layout, bias=True, residual=layout, activation="relu", pool=pool)
    check(case, pattern_mask(weight, pattern), pattern, Types("int8", torch.float32, True, True))


@pytest.mark.parametrize("activation", CPU_ACTIVATIONS)
def test_every_activation_and_float(activation):
    case = Case((21, 64), (40, 64), layout="standard", bias=True, residual="standard", activation=activation)
    for floats, rounds in ((torch.float32, False), (torch.float16, True), (torch.bfloat16, False)):
        check(case, pattern_mask(case.weight, "2:4"), "2:4", Types("int8", floats, rounds, not rounds))


def products(kernel, x, values, pattern, scales):
    """The output of each configuration."""
    ones = torch.ones(max(values.shape))
    weight = store(values, pattern, Quantization("int8", ones[: len(values)], ones[: x.shape[1]])).rounded
    places = (buffer((len(x), size, 1, 1), "standard") for size in reversed(values.shape))
    dtype = torch.float32 if scales.output is None else torch.int8
    samples = 0 if scales.sample is None else len(x)
    problem = Problem(*places, torch.int8, x.device, output_dtype=dtype, sample_scales=samples)
    for config in FAMILIES[kernel].configs(problem, weight):
        y = torch.ones(len(x), len(values), dtype=dtype)
        FAMILIES[kernel].prepare(problem, weight, config)(x, Epilogue(scales=scales), y)
        yield y


@pytest.mark.parametrize("pattern", ["2:4", "vector:16", "dense"])
def test_the_largest_numbers_do_not_saturate(target, pattern):
    x = torch.tensor([-128, 127], dtype=torch.int8).repeat(10)[:, None].expand(20, 512).contiguous()
    values = torch.tensor([-127.0, 127]).repeat(16)[:, None] * pattern_mask((32, 512), pattern)
    for y in products("cpu", x, values, pattern, Scales(torch.ones(32))):
        assert torch.equal(y, x.float() @ values.t())


@settings(max_examples=25)
@given(cases(), types, st.sampled_from([0, 0.5, 0.95]), st.integers(49, 130), st.booleans())
def test_any_wide_dense_layer_after_a_relu(case, types, zeros, filters, on_threads):
    groups, (_, channels, *taps) = case.x[1] // case.weight[1], case.weight
    channels += math.ceil(64 / math.prod(taps))
    case = replace(
        case, x=(case.x[0], groups * channels, *case.x[2:]), weight=(groups * filters, channels, *taps)
    )
    with three_eager_threads() if on_threads else nullcontext():
        check_eight_bits("cpu", case, torch.ones(case.weight), "dense", types, "cpu", input_zeros=zeros)


@pytest.mark.parametrize(("rows", "columns"), [(64, 255), (80, 256), (90, 257), (112, 4608)])
def test_rectified_tokens_sum_exactly_beside_signed_ones(target, rows, columns):
    x = torch.randint(-300, 128, (450, columns)).clamp(min=0).to(torch.int8)
    values = torch.randint(-127, 128, (rows, columns)).float()
    # The fullest list, an empty one, and a panel that must not become lists.
    x[0], x[1], x[-1, -1] = 127, 0, -1
    values[0], values[1], values[2] = 127, -127, (torch.arange(columns) % 2 * -1.0)
    for y in products("cpu", x, values, "dense", Scales(torch.ones(rows))):
        assert torch.equal(y, (x.double() @ values.double().t()).float())


def test_a_layer_after_a_relu_is_timed_on_such_an_input(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 64)).eval()
    x, timed, measure = torch.randn(50, 64), {}, candidates.measure
    zs.quantize(model, "int8", calibration=[x], include=["0", "2"])

    def noting(family, problem, weight, x, *rest):
        if problem.is_eight_bit:
            timed[weight.shape[1]] = bool(x.min() < 0), round(float((x == 0).float().mean()), 1)
        return measure(family, problem, weight, x, *rest)

    monkeypatch.setattr(candidates, "measure", noting)
    zs.accelerate(model, x)
    assert timed == {64: (True, 0.0), 96: (False, 0.5)}


def test_an_output_saturates_and_nan_stays_in_its_token(target):
    x, values = torch.full((4, 8), 100, dtype=torch.int8), torch.ones(20, 8)
    samples, ones = torch.tensor([1e30, -math.inf, math.nan, 2.5 / 800]), torch.ones(20)
    for y in products("cpu", x, values, "dense", Scales(ones, samples)):
        torch.testing.assert_close(y, 800 * samples[:, None] * ones, equal_nan=True)
    for y in products("cpu", x, values, "dense", Scales(ones, samples, output=ones)):
        assert y.t().tolist() == [[127, -128, 0, 2]] * 20


def test_sums_that_could_overflow_are_refused():
    shape = (1, int8.MOST_COLUMNS + 1)
    weight = store(torch.ones(shape), "dense", Quantization.nearest(torch.ones(shape), "int8")).rounded
    places = (buffer((1, size, 1, 1), "standard") for size in reversed(shape))
    problem = Problem(*places, torch.int8, weight.device, output_dtype=torch.float32)
    assert all("sums of 32 bits" in FAMILIES[name].refusal(problem, weight) for name in ("cpu", "onednn"))


@settings(max_examples=25)
@given(cases(), types, st.booleans(), st.data())
def test_nothing_outside_the_tensors_is_touched(case, types, at_end, data):
    prepare = FAMILIES["cpu"].prepare

    def walled(tensors):
        return [each if each is None else against_a_wall(each, at_end) for each in tensors]

    def prepare_walled(*arguments):
        def step(x, epilogue, y):
            x, *others, walled_y = walled((x, *epilogue[:3], y))
            prepare(*arguments)(x, Epilogue(*others, Scales(*walled(epilogue.scales))), walled_y)
            y.copy_(walled_y)

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FAMILIES["cpu"], "prepare", prepare_walled)
        check(case, data.draw(masks(case.weight)), None, types)


def test_an_old_compiler_gets_the_next_instruction_set(monkeypatch):
    unknown = OWN._replace(flags=("-mno-such-extension",))
    monkeypatch.setattr(native, "integer_sets", lambda _: (unknown, TARGETS[0]))
    assert library.integer_set() == TARGETS[0]


@settings(max_examples=25)
@given(
    st.tuples(*(st.sampled_from(sizes) for sizes in ([1, 3, 37], [1, 3, 70], [1, 1, 5], [1, 1, 7]))),
    st.sampled_from(INPUT_LAYOUTS),
    st.sampled_from(INPUT_LAYOUTS[:3]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    st.sampled_from([0, 1e30, math.inf, math.nan]),
)
def test_rounding_an_input(target, shape, layout, rounded_layout, is_static, dtype, outlier):
    scales = torch.rand(shape[1]) + 0.01
    x = torch.randint(-300, 300, shape) / 2 * scales[:, None, None]  # Ties, or next to them.
    x[-1, -1, -1, -1] = outlier
    x, y = in_layout(x.to(dtype), layout), in_layout(torch.ones(shape, dtype=torch.int8), rounded_layout)
    expected = round_input(x, scales, torch.int8, is_static=is_static, is_linear=False)
    x, y, scales, found = (against_a_wall(each, True) for each in (x, y, scales, torch.ones(shape[0])))
    places = (Strided.of(shape, each.stride()) for each in (x, y))
    with three_eager_threads():
        rounding = prepare_rounding.__wrapped__(
            Problem(*places, dtype, x.device, output_dtype=torch.int8), is_static
        )
        rounding(x, scales, y, found)
    torch.testing.assert_close((y, found), expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=20)
@given(cases(), types, st.booleans())
def test_onednn(case, types, has_a_compiler):
    reaches = [d * (k - 1) for d, k in zip(case.convolution.dilation, (*case.weight[2:], 1, 1), strict=False)]
    padding = tuple(map(min, case.convolution.padding, reaches))
    case = replace(case, convolution=case.convolution._replace(padding=padding))
    mask = torch.ones(case.weight)
    with pytest.MonkeyPatch.context() as patch:
        if onednn.why_inexact():  # A product saturates only together with its neighbour.
            assume(case.weight[1] > 1)
            mask[:, 1::2] = mask[:, -1] = 0
            patch.setattr(onednn, "why_inexact", lambda: None)
        if not has_a_compiler:
            patch.setattr(int8, "why_unavailable", lambda: "no C compiler was found")
        check(case, mask, "dense", types, "onednn")


def test_onednn_is_refused_exactly_where_it_saturates():
    x, values = torch.full((9, 300), 127, dtype=torch.int8), torch.full((50, 300), -127.0)
    (y,) = products("onednn", x, values, "dense", Scales(torch.ones(50)))
    assert torch.equal(y, x.float() @ values.t()) == (onednn.why_inexact() is None)
