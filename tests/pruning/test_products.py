"""However a model spells the product with a weight, that is fitted, and along its inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zeroskip as zs
from zeroskip._model.layers import find_layers
from zeroskip._pruning import dataflow

# Each gives [experts, tokens, out]. These take [experts, out, in].
AS_LINEAR = {
    "T": lambda x, w: torch.stack([x @ w[e].T for e in range(3)]),
    "mm": lambda x, w: torch.stack([torch.mm(x, w[e, :, :].t()) for e in torch.arange(3)]),
    "addmm": lambda x, w: torch.stack([torch.addmm(x[0], x, w.mT[e]) for e in range(3)]),
    "iterated": lambda x, w: torch.stack([F.linear(x, each) for each in w]),
    "bmm": lambda x, w: torch.bmm(x.expand(3, -1, -1), w.transpose(1, 2)),
    "weight first": lambda x, w: (w @ x.T).mT,
    "einsum": lambda x, w: torch.einsum("eoi, tei -> eto", w, x[:, None].expand(-1, 3, -1)),
    "gathered": lambda x, w: torch.einsum("ti,taoi->ato", x, w[x[:, :3].argsort()[:, :2]]),
    "gathered bmm": lambda x, w: torch.bmm(w[x[:, :3].argmax(1)], x[..., None]).permute(2, 0, 1),
}
TRANSPOSED = {
    "unbound": lambda x, w: torch.stack([x @ each for each in w.unbind()]),
    "linear": lambda x, w: torch.stack([F.linear(x, w[e].T, x[0]) for e in range(3)]),
    "gathered matmul": lambda x, w: (x[:, None] @ w[x[:, :3].argmax(1)]).transpose(0, 1),
    "broadcast": lambda x, w: x @ w,
    "baddbmm": lambda x, w: torch.baddbmm(x, x.expand(3, -1, -1), w),
    "ellipsis": lambda x, w: torch.einsum("...i,eio->e...o", x, w),
}


class Experts(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.w = nn.Parameter(torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return self.product(x, self.w).transpose(0, 1)


def of_rank_four():
    torch.manual_seed(1)
    return torch.randn(128, 4) @ torch.randn(4, 16)


@pytest.mark.parametrize("form", AS_LINEAR | TRANSPOSED)
@torch.no_grad()
def test_experts_are_fitted_along_their_inputs(form, tmp_path):
    product, x = (AS_LINEAR | TRANSPOSED)[form], of_rank_four()
    wanted = (model := Experts(product))(x)
    report = zs.prune(model, "2:4", calibration=x)
    assert not report.layers[0].reason
    assert (model(x) - wanted).norm() < 0.1 * wanted.norm()
    assert ((model.w if form in AS_LINEAR else model.w.mT).reshape(-1, 4).count_nonzero(1) == 2).all()
    zs.save(model, tmp_path / "model")
    assert zs.inspect(zs.load(tmp_path / "model", Experts(product))).layers[0].pattern == "2:4"


def test_with_no_data_the_text_of_forward_tells_the_inputs():
    class MoE(nn.Module):
        def forward(self, x):
            x = torch.einsum("ti,eio->teo", x, self.c)
            return torch.einsum("tei,eoi->to", x, self.d) @ self.a[0].T @ self.b[0]

    model = MoE()
    for name in "abcd":
        setattr(model, name, nn.Parameter(torch.ones(2, 4, 4)))
    assert [layer.is_transposed for layer in find_layers(model)] == [False, True, True, False]


@pytest.mark.parametrize("product", [lambda x, w: x @ w.T, lambda x, w: (w @ x.T).T])
@torch.no_grad()
def test_a_linear_layer_that_is_never_called(product):
    model, x = nn.Linear(16, 16), of_rank_four()
    wanted = product(x, model.weight)
    zs.prune(model, "2:4", calibration=x.split(32), forward=lambda model, x: product(x, model.weight))
    assert (product(x, model.weight) - wanted).norm() < 0.1 * wanted.norm()


def test_channels_that_a_transpose_reads_too_are_not_reordered():
    def forward(model, x):
        return model(x) + model[0].weight.T.sum(0)

    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    report = zs.prune(model, "2:4", calibration=[of_rank_four()], include="*", permute=True, forward=forward)
    assert not report.layers[1].reason


@pytest.mark.parametrize("budget", [False, True])
def test_every_call_of_a_layer_counts(budget, monkeypatch):
    def forward(model, x):
        return model(0 * x) + model(x)

    model, x = nn.Linear(16, 16), of_rank_four()
    wanted = forward(model, x)
    zs.prune(model, "unstructured", 0.5, calibration=x.split(32), forward=forward, budget=budget)
    assert (forward(model, x) - wanted).norm() < 0.1 * wanted.norm()
    monkeypatch.setattr(dataflow, "_MOST_REPEATED", 0)
    report = zs.prune(model, "2:4", calibration=[x], forward=lambda model, x: model(model(x)))
    assert "not refitted" in report.layers[0].reason
