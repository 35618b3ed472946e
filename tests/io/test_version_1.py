"""Every release must open version_1.model. Never write that file again: add another beside it."""

from pathlib import Path

import torch
from model_cases import assert_same
from safetensors import safe_open
from torch import nn

import zeroskip as zs

FILE = Path(__file__).with_name("version_1.model")


def build():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    model.extend(nn.Linear(*sizes) for sizes in ((32, 32), (32, 16), (16, 16), (16, 16), (16, 16)))
    model[8].weight = model[7].weight
    model.register_buffer("hidden", torch.zeros(3), persistent=False)
    return model.eval()


def as_saved():
    """The file holds zs.accelerate(as_saved(), torch.ones(2, 4, 4, 4), goal="memory", tune_for=[1])."""
    model = build()
    rows, columns = torch.arange(32)[:, None], torch.arange(36)
    masks = {
        0: ((rows % 2 + columns) % 3 == 0)[:8].view(8, 4, 3, 3),
        4: ((columns % 8 < 4) & ((rows + columns) % 4 < 2))[:, :32],
        5: ((rows * 3 + columns // 4 + columns) % 4 < 2)[:16, :32],
        6: ((rows * 16 + columns) ** 3 % 101 < 40)[:16, :16],
    }
    with torch.no_grad():
        for tensor in (*model.parameters(), model[1].running_mean, model.hidden):
            tensor.copy_((torch.arange(tensor.numel()) * 5 % 13 - 6.5).view_as(tensor) / 16)
        for index, mask in masks.items():
            model[index].weight.mul_(mask)
    return model


def test_it_still_opens():
    fast, model = zs.load(FILE, build), as_saved()
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(fast.hidden, model.hidden)
    assert fast[7].weight is fast[8].weight
    assert (zs.explain(fast).goal, zs.explain(fast).notes) == ("memory", [])
    assert_same(fast, model, torch.randn(3, 4, 4, 4))


def test_it_covers_each_packed_format():
    with safe_open(FILE, "pt") as file:
        manifest = file.metadata()["zeroskip.manifest"]
    for name in ("vector", "bitmask", "two_four", "shared_two_four"):
        assert f'"format": "{name}"' in manifest
