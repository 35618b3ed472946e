"""Every release must open version_2.model. Never write that file again: add another beside it."""

from pathlib import Path

import torch
from model_files import manifest_of
from torch import nn

import zeroskip as zs
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import attach
from zeroskip._model.rounding import Quantization
from zeroskip._model.shortcuts import Shortcut, attach_shortcuts

FILE = Path(__file__).with_name("version_2.model")


def build():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.ReLU(), nn.Flatten(2), nn.Conv1d(8, 8, 1))
    model.extend([nn.Flatten(), nn.Linear(32, 32), nn.Linear(32, 16), *(nn.Linear(16, 16) for _ in range(3))])
    model[9].weight = model[8].weight
    return model.eval()


def as_saved():
    """The file holds zs.accelerate(as_saved(), torch.ones(2, 8, 4, 4), goal="memory", compile=False)."""
    model = build()
    rows, columns = torch.arange(32)[:, None], torch.arange(32)
    masks = {
        3: ((rows + columns) % 4 < 2)[:8, :8, None],
        5: (rows * 3 + columns // 4 + columns) % 4 < 2,
        6: (columns % 3 == 0).expand(16, -1),
        7: ((rows * 16 + columns) ** 3 % 101 < 40)[:16, :16],
    }
    schemes = {"0": ("int8", True), "5": ("fp8", False), "6": ("int8", False), "7": ("int8-weights", False)}
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.copy_((torch.arange(tensor.numel()) * 5 % 13 - 6.5).view_as(tensor) / 16)
        for index, mask in masks.items():
            model[index].weight.mul_(mask)
    for layer in find_layers(model):
        if scheme := (schemes | {"9": ("fp8", True)}).get(layer.name):
            # Powers of two, so that every weight lies on its grid.
            input_scales = 2.0 ** -(4 + torch.arange(layer.weight.shape[1] * layer.groups) % 2)
            scales = 2.0 ** -(10 + torch.arange(len(layer.weight)) % 2)
            attach(layer, Quantization(scheme[0], scales, input_scales, scheme[1]))
    attach_shortcuts(model, [Shortcut("1", "output", "int8", torch.arange(1, 9) / 32)])
    return model


def test_it_still_opens():
    fast, model, x = zs.load(FILE, build), as_saved(), torch.randn(3, 8, 4, 4)
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert fast[8].weight is fast[9].weight
    assert [fast[index].weight.precision for index in (3, 5, 6, 7)] == [None, "fp8", "int8", "int8-weights"]
    assert torch.equal(zs.to_dense(fast)(x), model(x))
    assert (fast(x) - model(x)).norm() < 0.05 * model(x).norm()


def test_it_covers_each_way_to_hold_a_layer():
    entries = [entry for name, entry in manifest_of(FILE)["tensors"].items() if name.endswith("weight")]
    found = {(x.get("packed", {}).get("format"), x.get("scheme", {}).get("precision")) for x in entries}
    assert found == {
        *((None, None), ("two_four", None), (None, "fp8")),
        *(("dense", "int8"), ("two_four", "fp8"), ("vector", "int8"), ("bitmask", "int8-weights")),
    }
