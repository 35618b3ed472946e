"""Linear layers with unstructured weights."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases, check_family
from torch import nn
from unstructured_cases import DTYPES, check_every_variant, uneven_mask

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.csr.scattered import scattered_configs
from zeroskip._kernels.unstructured.work import Work
from zeroskip._runtime import nvrtc

pytestmark = pytest.mark.gpu

LAYERS = {
    "one token": Case((1, 4608), (70, 4608), layout="standard", bias=True, activation="relu"),
    "odd sizes": Case((13, 333), (37, 333), layout="sliced", scale=True, residual="standard"),
    "one odd token": Case((1, 301), (45, 301), layout="sliced", residual="standard"),
    "standard": Case((21, 256), (134, 256), layout="standard", bias=True, scale=True, residual="standard"),
    "feature-major": Case((296, 600), (150, 600), residual="feature_major"),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_variant_matches_exactly(name, dtype):
    check_every_variant("csr", LAYERS[name], 0.15, dtype)


@pytest.mark.parametrize("density", [0, 1])
@pytest.mark.parametrize("name", ["one token", "standard"])
def test_an_empty_and_a_full_weight(name, density):
    check_every_variant("csr", LAYERS[name], density, torch.float16)


def check_scattered(case, density, dtype=torch.float16):
    """The mask is so uneven that some parts need more loads than were asked for ahead."""
    with patch.object(FAMILIES["csr"], "configs", lambda *given: list(scattered_configs(Work.of(*given)))):
        mask = uneven_mask(case.weight, density)
        mask[:16, :64] = True
        check_family("csr", case, mask, "unstructured", dtype, "cuda", integers=dtype == torch.float16)


@pytest.mark.parametrize("density", [0.05, 0.25, 0.45])
def test_small_scattered_layers_match_exactly(density):
    case = Case((37, 840), (70, 840), layout="standard", bias=True, residual="standard", activation="relu")
    check_scattered(case, density)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("tokens", "shape"), [(13, (20001, 1288)), (5, (50, 140000)), (70, (3000, 5120))])
def test_scattered_layers_of_many_tiles_or_chunks(tokens, shape, dtype):
    check_scattered(Case((tokens, shape[1]), shape, layout="sliced", scale=True), 0.25, dtype)


def test_a_block_with_many_tiles_and_chunks():
    check_every_variant("csr", Case((16, 4800), (4500, 4800), layout="standard"), 0.05, torch.float16)


@settings(max_examples=40)
@given(
    cases().filter(lambda case: len(case.x) == 2), st.sampled_from(DTYPES[:2]), st.sampled_from([0.05, 0.4])
)
def test_any_layer(case, dtype, density):
    check_family("csr", case, uneven_mask(case.weight, density), "unstructured", dtype, "cuda")


def test_other_numbers_of_tokens_compile_nothing_and_pack_little(monkeypatch):
    weight = zs.pack(torch.randn(256, 512) * uneven_mask((256, 512), 0.1), "unstructured").to(
        "cuda", torch.half
    )
    zs.linear(torch.randn(1, 512, device="cuda").half(), weight, kernel="csr")
    monkeypatch.setattr(nvrtc, "compile_variant", None)
    for tokens in (2, 9, 50, 100, 300, 700, 1500, 3000, 5000, 20, 1):
        x = torch.randn(512, tokens, device="cuda").half().t()
        exact = x.float() @ weight.to_dense().float().t()
        torch.testing.assert_close(zs.linear(x, weight, kernel="csr").float(), exact, atol=1e-3, rtol=2e-3)
    # The bitmask, the gaps and three packings, each of which pads so small a weight much.
    assert weight.stored.resident_bytes() < 10 * weight.nbytes


@pytest.mark.parametrize(("sparsity", "share"), [(0.5, 0.6), (0.9, 0.2)])
def test_the_memory_of_a_layer_and_of_its_file(sparsity, share, tmp_path):
    model = nn.Sequential(nn.Linear(2048, 2048, bias=False)).cuda().half().requires_grad_(False)
    weight, x = model[0].weight, torch.randn(40, 2048, device="cuda").half()
    weight.mul_(zs.mask(weight, "unstructured", sparsity))
    fast = zs.accelerate(model, x[:1], goal="memory")
    for tokens in (1, 16, 40):
        torch.testing.assert_close(fast(x[:tokens]), model(x[:tokens]), atol=2e-3, rtol=2e-3)
    zs.save(fast, tmp_path / "model.safetensors")
    assert zs.explain(fast).layers[0].kernel == "csr"
    assert (
        max(zs.explain(fast).bytes, (tmp_path / "model.safetensors").stat().st_size) <= share * weight.nbytes
    )
