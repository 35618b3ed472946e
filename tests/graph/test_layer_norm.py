"""A LayerNorm reads feature-major tokens, so a transformer's layout reaches through it."""

import pytest
import torch
import torch.nn.functional as F
from compile_checks import assert_compiles_cleanly
from model_cases import assert_same, call, calls_in, pruned, tuned_for
from torch import nn

from zeroskip._kernels import layer_norm as kernel
from zeroskip._ops import to_layout
from zeroskip._ops.layer_norm import layer_norm

DEVICES = [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.float16, 1e-2, marks=pytest.mark.gpu)]


class Encoder(nn.Module):
    """Two MLPs with a norm after each, as in BERT."""

    def __init__(self):
        super().__init__()
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2)
        )
        self.norm, self.weight = nn.LayerNorm(32), nn.Parameter(torch.randn(32))
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        x = self.norm(self.mlps[0](x) + x)
        return F.layer_norm(self.mlps[1](x) + x, (32,), self.weight, eps=0.1).view(-1)


@pytest.mark.parametrize(("dtype", "runs"), [(torch.float16, 2), (torch.bfloat16, 4)])
def test_it_compiles(dtype, runs):
    assert_compiles_cleanly(kernel.layer_norm_variant(dtype, runs), "sm_90a", "SHFL")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["standard", "feature_major"])
@pytest.mark.parametrize("shape", [(8, 8), (3, 7, 200), (41, 768), (17, 2048), (5, 64), (16, 20)])
def test_the_kernel(shape, layout, dtype):
    x = to_layout((torch.randn(shape) + 3).to("cuda", dtype), "feature_major", is_linear=True)
    weight, bias = torch.randn(2, shape[-1]).to(x)
    for terms in ((weight, bias), (None, None)):
        y = layer_norm(x, *terms, 1e-3, layout)
        wanted = F.layer_norm(x.double(), shape[-1:], *(t if t is None else t.double() for t in terms), 1e-3)
        torch.testing.assert_close(y, to_layout(wanted.to(dtype), layout, is_linear=True), check_stride=True)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
def test_the_layout_reaches_through(monkeypatch, device, dtype, tolerance):
    model, x = pruned(Encoder(), "vector:32").to(device, dtype), torch.randn(2, 12, 32).to(device, dtype)
    monkeypatch.setattr("zeroskip._graph.vocabulary.can_normalize", lambda *_: True)
    fast = tuned_for(model, "feature_major")
    assert_same(fast, model, x, tolerance)
    assert calls_in(fast) == ["to_layout", *["layer", "layer", "layer_norm"] * 2, "view"]
    torch.compiler.reset()
    compiled = torch.compile(fast, fullgraph=True, dynamic=True, backend="aot_eager")
    for each in (fast, compiled):
        assert_same(each, model, x, tolerance)
        assert_same(each, model, torch.randn(3, 7, 32).to(x), tolerance)
    assert_same(fast, model, x[:1, :3], tolerance)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(call(fast, x), call(model, x), rtol=0.1, atol=0.1)
