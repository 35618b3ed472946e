"""The dense family, and through it the epilogue pass that every other family uses too."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from layer_cases import ACTIVATIONS, Case, cases, check_family, in_layout, vector_mask
from unstructured_cases import DTYPES, uneven_mask

from zeroskip._formats import store
from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.problem import Convolution, Epilogue, Pool
from zeroskip._kernels.unstructured import unpack
from zeroskip._ops import Operation, to_layout
from zeroskip._ops.operation import describe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@settings(max_examples=150)
@given(cases())
def test_any_layer_on_the_cpu(case):
    check_family("dense", case, vector_mask(case.weight, 4, 0.5), None, torch.float32, "cpu", integers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@settings(max_examples=40)
@given(cases())
def test_any_layer_on_the_gpu(dtype, case):
    check_family("dense", case, vector_mask(case.weight, 4, 0.5), None, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(cases())
def test_any_unstructured_layer_on_the_gpu(dtype, case):
    check_family("dense", case, uneven_mask(case.weight, 0.3), "unstructured", dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0, 0.4, 1])
@pytest.mark.parametrize("shape", [(1, 1), (5, 8), (37, 333), (16, 128), (70, 1160)])
def test_unpacking_writes_every_element(monkeypatch, shape, density, dtype):
    weight = torch.randn(shape).masked_fill(~uneven_mask(shape, density), 0).to("cuda", dtype)
    monkeypatch.setattr(unpack, "tensor_maker", lambda *_: lambda: torch.full_like(weight, torch.nan))
    assert torch.equal(unpack.prepare_unpacking(store(weight, "unstructured"))(), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [13, 200])
def test_a_transposing_copy_finishes(dtype, tokens):
    case = Case((tokens, 136), (136, 136), residual="standard", bias=True, activation="relu")
    x, residual, bias = (torch.randn(shape, device="cuda").to(dtype) for shape in (case.x, case.x, 136))
    x, y = in_layout(x, "feature_major"), torch.empty_like(residual)
    weight = store(x.new_ones(case.weight), "dense")
    problem = describe(case.operation._replace(layout="standard"), x, weight, Epilogue(None, bias, residual))
    prepare_epilogue(problem)(x, Epilogue(None, bias, residual), y)
    assert torch.equal(y, (x.float() + bias + residual).relu().to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["channels_last", "feature_major"])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("pool", [Pool(2, 2, 0), Pool(2, 1, 1), Pool(3, 2, 1), Pool(5, 3, 2), Pool(9, 9, 0)])
def test_a_pool_follows_scales_of_any_sign_and_keeps_nan(dtype, layout, activation, pool):
    x = torch.randint(-9, 10, (8, 24, 11, 13), device="cuda").to(dtype)
    x.view(-1)[::397], x.view(-1)[1::401], x.view(-1)[2::409] = torch.nan, torch.inf, -torch.inf
    x, (scale, bias) = in_layout(x, layout), torch.randint(-2, 3, (2, 24), device="cuda").float()
    operation, weight = Operation(Convolution(), activation, pool), store(x.new_ones(24, 24, 1, 1), "dense")
    for epilogue in (Epilogue(scale, bias), Epilogue(None, bias), Epilogue()):
        wanted = x.double() * (1 if epilogue.scale is None else scale[:, None, None])
        wanted = ACTIVATIONS[activation](wanted + (0 if epilogue.bias is None else bias[:, None, None]))
        wanted = F.max_pool2d(wanted, *pool).to(dtype)
        y = in_layout(torch.full_like(wanted, 99), layout)
        prepare_epilogue(describe(operation, x, weight, epilogue))(x, epilogue, y)
        torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 64, 40), (40, 1, 64), (40, 64, 1)])
def test_axes_of_size_one(tokens, inputs, outputs):
    case = Case((tokens, inputs), (outputs, inputs), layout="standard", bias=True)
    check_family("dense", case, torch.ones(case.weight), "dense", torch.float16, "cuda")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    case = Case((40, 48), (72, 48), bias=True, residual="standard", activation=activation)
    check_family("dense", case, torch.ones(case.weight), "dense", torch.float32, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(32, 72, 7, 7), (3, 5, 9, 11), (1, 130, 1, 1), (16, 3, 20, 24), (131, 200), (16, 200)]
)
def test_conversions_keep_every_value(device, dtype, shape):
    x = torch.randn(shape, dtype=dtype, device=device)
    layouts = ["standard", "feature_major", *(["channels_last"] if len(shape) == 4 else [])]
    for source in [*layouts, "sliced"]:
        for target in layouts:
            converted = to_layout(in_layout(x, source), target, is_linear=len(shape) == 2)
            assert torch.equal(converted, x)
            if len(shape) == 4 and min(shape) > 1:
                assert converted.stride() == in_layout(x, target).stride()


@pytest.mark.parametrize("device", DEVICES)
def test_conversions_of_one_shape_tell_their_inputs_apart(device):
    memory = torch.randn(24 * 16 + 1, device=device)
    aligned, shifted = memory[:-1].view(24, 16), memory[1:].view(24, 16)
    for x in (aligned, shifted, aligned.half(), aligned.cpu(), aligned.clone().requires_grad_()):
        converted = to_layout(x, "feature_major", is_linear=True)
        torch.testing.assert_close(converted, x, rtol=0, atol=0)
        assert (converted.stride(), converted.requires_grad) == ((1, 24), x.requires_grad)
