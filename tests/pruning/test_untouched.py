"""Pruning changes only what it was asked to, and nothing if it fails."""

import copy

import pytest
import torch
from torch import nn

import zeroskip as zs
from zeroskip._pruning import changes


def blocks():
    def block():
        return nn.Sequential(nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU())

    return nn.Sequential(block(), block(), block(), block(), nn.Linear(32, 4)).eval()


def assert_identical(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_channels_keep_their_order():
    dense, x = blocks(), torch.randn(512, 32)
    zs.prune(model := copy.deepcopy(dense), "2:4", calibration=x)
    assert_identical(model[0], dense[0])
    assert torch.cosine_similarity(model[:2](x), dense[:2](x), 0).nanmean() > 0.8


@pytest.mark.parametrize("permute", [False, True])
@pytest.mark.parametrize("excluded", ["2", "1.1"])
def test_nothing_inside_an_excluded_module_changes(excluded, permute):
    model = copy.deepcopy(dense := blocks())
    zs.prune(model, "2:4", calibration=torch.randn(256, 32), exclude=excluded, permute=permute)
    assert_identical(model.get_submodule(excluded), dense.get_submodule(excluded))
    assert not model[3][0].weight.all()


def test_a_weight_that_an_excluded_module_shares_stays():
    model = nn.ModuleDict(
        {"table": nn.Embedding(32, 32), "head": nn.Linear(32, 32), "other": nn.Linear(32, 32)}
    )
    model.head.weight = model.table.weight
    report = zs.prune(model, "2:4", exclude="table", include="*")
    assert [row.reason for row in report.layers] == ["tied to an excluded module", ""]


class LoRALinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(32, 32), nn.Linear(32, 4), nn.Linear(4, 32)


def test_lora_matrices_stay_unless_they_are_included():
    peft = nn.ModuleDict({f"lora_{end}": nn.ModuleDict({"default": nn.Linear(32, 32)}) for end in "AB"})
    model = nn.Sequential(nn.Linear(32, 32), LoRALinear(), nn.Linear(32, 32), peft)
    reasons = [row.reason for row in zs.prune(model, "2:4").layers]
    assert reasons == ["first layer", "", *["a LoRA matrix"] * 2, "last layer", *["a LoRA matrix"] * 2]
    assert zs.prune(model, "2:4", include="1.down").layers[2].pattern == "2:4"


class Streaming(nn.Sequential):
    def forward(self, x):
        self.state[:16].mul_(0.9).add_(x.mean())
        return super().forward(x + self.state)


def test_buffers_that_the_model_advances_are_restored():
    dense = Streaming(*blocks())
    dense.register_buffer("state", torch.ones(32))
    model = copy.deepcopy(dense)
    with pytest.raises(zs.ZeroskipError, match="fails on a batch"):
        zs.prune(model, "2:4", calibration=[torch.randn(8, 32), torch.randn(8, 31)])
    assert_identical(model, dense)
    zs.prune(model, "2:4", calibration=torch.randn(64, 32))
    assert torch.equal(model.state, dense.state)


def test_an_interrupt_while_the_weights_are_written_undoes_them(monkeypatch):
    model, write, count = copy.deepcopy(dense := blocks()), changes.write_tensor, iter(range(100))

    def interrupted(*args):
        write(*args)
        if next(count) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(changes, "write_tensor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        zs.prune(model, "2:4", calibration=torch.randn(64, 32))
    assert_identical(model, dense)
