import pytest
import torch
from command_line import CNN, error, report, small_cnn, succeed
from PIL import Image
from torch import nn

import zeroskip as zs
from zeroskip._cli.mask_plot import mask_panels


@pytest.fixture
def pruned(tmp_path):
    model = small_cnn()
    zs.prune(model, "shuffled:16", 0.75)
    zs.save(model, tmp_path / "pruned.safetensors")
    return tmp_path / "pruned.safetensors"


def test_before_pruning():
    found = report("inspect", CNN, "--device cpu --batch 2 --pattern 2:4")
    assert [estimate["label"] for estimate in found["estimates"]] == ["2:4"]
    assert [layer["sparsity"] for layer in found["layers"]] == [0] * 4
    assert all(layer["microseconds"] > 0 for layer in found["layers"])


def test_a_checkpoint_alone_shows_its_structure_and_is_drawn(pruned, tmp_path):
    found = report("inspect", pruned, "--plot", tmp_path / "masks.png")
    assert [(layer["name"], layer["pattern"], layer["sparsity"]) for layer in found["layers"]] == [
        ("0", "dense", 0),
        ("3", "shuffled:16", 0.75),
        ("6", "shuffled:16", 0.75),
        ("10", "dense", 0),
    ]
    with Image.open(tmp_path / "masks.png") as picture:
        assert picture.convert("L").getextrema()[0] < 60


def test_with_its_architecture_it_is_timed_too(pruned):
    assert "as it is" in succeed("inspect", CNN, "--device cpu --batch 2 --pattern 2:4 --weights", pruned)


def test_a_drawn_mask_has_its_groups_together():
    model = small_cnn()
    zs.prune(model, "shuffled:16", 0.75)
    groups = mask_panels(model, zs.inspect(model).layers)[0].kept.view(4, 16, -1)
    assert torch.equal(groups, groups[:, :1].expand_as(groups))


def test_the_plot_is_checked_first():
    assert "must end in .png" in error("inspect no_such_module:factory --plot masks.txt")


def test_a_checkpoint_alone_lists_every_kind_of_layer(tmp_path):
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 16, 3))
    model = nn.Sequential(normed, nn.Conv3d(16, 16, 2), nn.MultiheadAttention(16, 2), nn.GRU(16, 16))
    names = [row.name for row in zs.prune(model, "2:4", include="*").layers]
    others = {"experts.w": model[3].weight_hh_l0.view(3, 16, 16), "positions": torch.ones(2, 3, 4)}
    torch.save(model.state_dict() | others, tmp_path / "all.pt")
    rows = report("inspect", tmp_path / "all.pt", "--plot", tmp_path / "masks.png")["layers"]
    assert {row["name"]: row["pattern"] for row in rows} == dict.fromkeys([*names, "experts.w"], "2:4")
    assert rows[0]["shape"] == [16, 16, 3]
