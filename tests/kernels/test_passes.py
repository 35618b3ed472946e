"""The passes around an eight-bit product: rounding its input, and the epilogue on its own."""

import random

import pytest
import torch
import torch.nn.functional as F
from layer_cases import ACTIVATIONS, INPUT_LAYOUTS, in_layout

from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Epilogue, Pool, Problem, Scales
from zeroskip._kernels.rounding import prepare_rounding
from zeroskip._model.rounding import FP8, LARGEST, in_eight_bits, round_input

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HALF, BFLOAT, FLOAT, INT8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
POISON = 0x55


def laid_out(values, layout, dtype):
    """ "padded" is feature-major with a longer pitch."""
    if layout == "padded":
        laid = in_layout(
            torch.cat([values, values.new_zeros(16 - len(values) % 16, *values.shape[1:])]), "feature_major"
        )
        laid = laid[: len(values)]
    else:
        laid = in_layout(values, layout)
    memory = memory_of(laid).to(dtype)
    return memory.as_strided(laid.shape, laid.stride(), laid.storage_offset())


def memory_of(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def poisoned(shape, layout, dtype, device):
    y = laid_out(torch.zeros(shape, device=device), layout, dtype)
    y.untyped_storage().fill_(POISON)
    return y


def place(tensor):
    return Strided.of(tensor.shape, tensor.stride(), tensor.data_ptr() % 16 == 0)


def assert_holds_only(y, expected, context):
    """What lies between its elements must be as it was."""
    torch.testing.assert_close(
        y.float(), expected.float(), rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{context} {m}"
    )
    y.copy_(poisoned(y.shape, "standard", y.dtype, y.device))
    assert (memory_of(y).view(torch.uint8) == POISON).all(), context


def powers_of_two(count, device, around=0):
    return 2.0 ** (torch.randint(-1, 2, (count,), device=device) + around)


def check_rounding(shape, layouts, floats, dtype, is_static, device="cuda"):
    """Every scale comes out as a power of two, so a reciprocal is exact, and so are the many ties."""
    scales, batch = powers_of_two(shape[1], device), shape[0]
    steps = torch.randint(-254, 255, shape, device=device).view(batch, -1) / 2
    samples, places = (
        torch.arange(batch, device=device),
        torch.randint(steps.shape[1], (batch,), device=device),
    )
    steps[samples, places] = -LARGEST[dtype]
    steps *= powers_of_two(batch, device)[:, None]
    for sample, value in zip(range(1, batch), (torch.nan, torch.inf), strict=False):
        steps[sample, places[sample]] = value
    steps[3:4] = 0
    x = laid_out(steps.view(shape) * scales[:, None, None], layouts[0], floats)
    y, found = poisoned(shape, layouts[1], dtype, device), torch.full((batch + 1,), 7.0, device=device)
    problem = Problem(place(x), place(y), floats, x.device, output_dtype=dtype)
    prepare_rounding(problem, is_static)(x, scales, y, found[:-1])
    expected, wanted = round_input(x.cpu(), scales.cpu(), dtype, is_static=is_static, is_linear=False)
    torch.testing.assert_close(
        found.cpu(),
        F.pad(wanted, (0, 1), value=7),
        rtol=2e-7,
        atol=0,
        equal_nan=True,
        msg=lambda m: f"{problem} {m}",
    )
    assert_holds_only(y, expected.to(device), problem)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("floats", "dtype", "is_static"), [(HALF, INT8, False), (BFLOAT, FP8, True), (FLOAT, FP8, False)]
)
def test_rounding_any_strides(floats, dtype, is_static):
    choose, layouts = random.Random(0).choice, (*INPUT_LAYOUTS, "padded")
    for _ in range(12):
        image = choose([(1, 1), (1, 1), (7, 7), (3, 16)])
        shape = (choose([1, 3, 16, 37, 300]), choose([1, 3, 64, 200, 1031]), *image)
        check_rounding(shape, (choose(layouts), choose(layouts)), floats, dtype, is_static)


@pytest.mark.gpu
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("target", ["channels_last", "padded"])
def test_rounding_large_inputs(target, is_static):
    tokens = [(1, 4096), (16, 14336), (5, 70000), (1000, 768), (200, 14336)]
    for shape in [*((*each, 1, 1) for each in tokens), (16, 64, 56, 56), (1, 64, 56, 56), (4, 3, 224, 224)]:
        for source in INPUT_LAYOUTS[:3]:
            check_rounding(shape, (source, target), HALF, INT8, is_static)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 14336, 1, 1), (4, 64, 96, 96)])
def test_rounding_replays_in_a_graph_and_forgets_the_last_input(shape):
    x, scales = torch.randn(shape, device="cuda").half(), torch.rand(shape[1], device="cuda") + 0.5
    y, found = torch.empty_like(x, dtype=INT8), torch.empty(len(x), device="cuda")
    rounding = prepare_rounding(Problem(place(x), place(y), HALF, x.device, output_dtype=INT8), False)
    rounding(x, scales, y, found)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rounding(x, scales, y, found)
    for size in (torch.nan, 100, 0.01):
        x.copy_(torch.randn_like(x) * size)
        graph.replay()
    expected, wanted = round_input(x, scales, INT8, is_static=False, is_linear=False)
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0)
    flips = (y.int() - expected).abs()
    assert flips.max() <= 1
    assert flips.float().mean() < 1e-4


def test_rounding_in_pytorch_keeps_to_the_strides():
    check_rounding((5, 6, 2, 3), ("sliced", "padded"), HALF, FP8, False, "cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("source", "floats", "rounded", "target"),
    [
        (INT8, FLOAT, INT8, INT8),
        (FP8, FLOAT, FP8, FP8),
        (torch.int32, HALF, INT8, HALF),
        (FLOAT, BFLOAT, None, FP8),
        (HALF, BFLOAT, INT8, INT8),
    ],
)
def test_the_epilogue_with_any_types_and_scales(device, source, floats, rounded, target):
    choose, layouts = random.Random(1).choice, (*INPUT_LAYOUTS, "padded")

    def integers(shape, dtype, layout="standard"):
        values = torch.randint(-128, 128, shape, device=device).float()
        if dtype not in (INT8, torch.int32) and values.numel() > 300 and len(shape) > 1:
            values.view(-1)[::293] = torch.nan
        return laid_out(values, layout, dtype) if len(shape) > 1 else values.to(dtype)

    for _ in range(150 if device == "cuda" else 4):
        pool = choose([None, None, Pool(3, 2, 1), Pool(2, 2, 1)])
        batch, channels, *_ = shape = (choose([1, 5, 16, 40]), choose([3, 24, 72]), *choose([(1, 1), (5, 8)]))
        is_on = choose([lambda: False, lambda: choose([False, True]), lambda: choose([False, True])])
        layout, activation = choose(layouts), "relu" if is_on() else None
        x = integers(shape, source, layout)
        residual = integers(shape, rounded or floats, choose(layouts)) if is_on() else None
        scale = powers_of_two(channels, device) * choose([1, -1]) if is_on() else None
        bias = integers((channels,), choose([floats, FLOAT])) if is_on() else None
        scales = Scales(
            powers_of_two(channels, device) if is_on() else None,
            powers_of_two(choose([1, batch]), device) if is_on() else None,
            powers_of_two(channels, device) if residual is not None and rounded and is_on() else None,
            powers_of_two(channels, device, 1) if target in LARGEST and is_on() else None,
        )

        def per_channel(vector, absent=1):
            return absent if vector is None else vector.double()[:, None, None]

        exact = x.double() * per_channel(scales.weight) * per_channel(scale)
        exact = exact * (1 if scales.sample is None else scales.sample[:, None, None, None]) + per_channel(
            bias, 0
        )
        exact = ACTIVATIONS[activation](
            exact + (0 if residual is None else residual.double() * per_channel(scales.residual))
        )
        exact = (F.max_pool2d(exact, *pool) if pool else exact) / per_channel(scales.output)
        y = poisoned(exact.shape, choose([layout, choose(layouts)]), target, device)
        problem = Problem(
            place(x),
            place(y),
            source,
            x.device,
            has_scale=scale is not None,
            bias_dtype=None if bias is None else bias.dtype,
            residual=None if residual is None else place(residual),
            activation=activation,
            pool=pool,
            weight_dtype=rounded or INT8,
            output_dtype=target,
            has_rounded_residual=residual is not None and rounded is not None,
            float_dtype=floats,
            sample_scales=0 if scales.sample is None else len(scales.sample),
        )
        prepare_epilogue(problem)(x, Epilogue(scale, bias, residual, scales), y)
        assert_holds_only(
            y, in_eight_bits(exact.float(), target) if target in LARGEST else exact.to(target), problem
        )
