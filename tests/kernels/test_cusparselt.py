import pytest
import torch
from eight_bit_cases import Types, check_eight_bits
from layer_cases import Case, check_family

import zeroskip as zs
from zeroskip._kernels.cusparselt.library import why_unavailable

FUSED = {"scale": True, "bias": True, "activation": "relu"}


def packed(shape, pattern="2:4", dtype=torch.float16):
    weight = torch.randn(shape)
    return zs.pack((weight * zs.mask(weight, pattern)).to(dtype), pattern)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (((32, 32), "16:2:8"), "needs the pattern 2:4"),
        (((32, 32), "2:4", torch.float32), "float16 and bfloat16"),
        (((32, 200),), "multiples of 16"),
        (((32, 32, 3, 3),), "no convolution but 1 x 1"),
        (((32, 32),), "NVIDIA GPU"),
    ],
)
def test_says_why_it_cannot_serve(weight, message):
    weight = packed(*weight)
    layer = zs.linear if len(weight.shape) == 2 else zs.conv2d
    with pytest.raises(zs.ZeroskipError, match=message):
        layer(torch.ones(8, *weight.shape[1:], dtype=weight.dtype), weight, kernel="cusparselt")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 208), (144, 208), layout="standard", bias=True),
        Case((304, 208), (144, 208), layout="standard", residual="sliced", **FUSED),
        Case((304, 208), (144, 208), layout="feature_major"),
        Case((301, 208), (144, 208), layout="sliced", output_layout="feature_major", residual="standard"),
        Case((2, 64, 6, 6), (32, 64, 1, 1), layout="channels_last", residual="channels_last", **FUSED),
        Case((3, 64, 5, 7), (32, 64, 1, 1), layout="standard"),
        Case((8, 64, 5, 7), (32, 64, 1, 1), layout="feature_major", output_layout="channels_last"),
    ],
)
def test_with_and_without_a_search(case, dtype, monkeypatch):
    if reason := why_unavailable():
        pytest.skip(reason)
    # On these sizes the library's search faults in float16.
    monkeypatch.setenv("ZEROSKIP_SEARCH_CUSPARSELT", str(int(dtype == torch.bfloat16)))
    check_family("cusparselt", case, zs.mask(torch.randn(case.weight), "2:4"), "2:4", dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "types",
    [Types(sample_scales="each"), Types("int8", torch.float32, True, True), Types("fp8", torch.bfloat16)],
)
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 224), (160, 224), layout="standard", bias=True),
        Case((304, 2048), (160, 2048), layout="standard", residual="sliced", **FUSED),
        Case((304, 32), (32, 32), layout="feature_major"),
        Case((2, 64, 4, 6), (32, 64, 1, 1), layout="channels_last", residual="channels_last", **FUSED),
        Case((3, 64, 5, 7), (96, 64, 1, 1), layout="standard"),
    ],
)
def test_in_eight_bits(case, types):
    if reason := why_unavailable():
        pytest.skip(reason)
    check_eight_bits("cusparselt", case, zs.mask(torch.randn(case.weight), "2:4"), "2:4", types, "cuda")
