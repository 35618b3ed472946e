import json

import numpy as np
import pytest
import torch
from command_line import CNN, MLP, error, report, small_cnn, small_mlp, succeed
from PIL import Image
from safetensors import safe_open
from torch.nn.utils import prune

import zeroskip as zs

ON_CPU = "--device cpu --batch 4"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(60):
        Image.fromarray(random.integers(0, 256, (9, 10, 3), np.uint8)).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_file_holds_the_model_that_was_reported(photos, out, device):
    flags = f"--pattern shuffled:32 --sparsity 0.75 --batch 8 --no-compile --device {device}"
    found = report("optimize", CNN, flags, "--calibration", photos, "-o", out)
    assert found["judged_on"] == "20 images kept out of the calibration"
    assert found["comparison"]["predictions"] == 20
    assert found["file_bytes"] == out.stat().st_size < found["explanation"]["dense_bytes"]
    speed = found["speed"]
    assert found["speedup"] == min(speed["dense_microseconds"].values()) / speed["microseconds"]
    assert speed["timer"] == {"cpu": "the clock", "cuda": "CUDA-graph replay"}[device]
    loaded = zs.load(out, small_cnn, device="cpu", dtype=torch.float32)
    assert [round(layer.sparsity, 2) for layer in zs.explain(loaded).layers] == [0, 0.75, 0.75, 0]


@pytest.mark.usefixtures("untraced")
def test_poor_agreement_is_said_with_its_remedy(photos, out):
    flags = "--pattern vector:64 --sparsity 0.98 --method magnitude"
    text = succeed("optimize", CNN, ON_CPU, flags, "--calibration", photos, "-o", out)
    for wanted in (
        "kernel",
        "reason",
        "Speed:",
        "Size:",
        "Agreement: poor",
        "Do not use",
        "a lower --sparsity",
        "finetune",
    ):
        assert wanted in text
    assert "2:4" not in text


@pytest.mark.parametrize("flags", ["--pattern 2:4", "--precision fp8 --exclude 0"])
@pytest.mark.usefixtures("untraced")
def test_a_change_without_data_warns(out, flags):
    assert "was not measured" in succeed("optimize", MLP, ON_CPU, flags, "-o", out)


@pytest.mark.usefixtures("untraced")
def test_quantizing_follows_pruning_and_the_file_keeps_both(tmp_path, out):
    np.save(data := tmp_path / "x.npy", torch.randn(96, 12).numpy())
    flags = "--pattern 2:4 --precision int8 --goal memory --calibration"
    found = report("optimize", MLP, ON_CPU, flags, data, "-o", out)
    assert [layer["precision"] for layer in found["quantization"]["layers"]] == ["int8", "int8", "float"]
    assert found["quantization"]["method"] == "second-order"
    succeed(
        "optimize", MLP, ON_CPU, "--goal memory --weights", out, "-o", again := tmp_path / "2.safetensors"
    )
    first, second = (zs.load(path, small_mlp)[2].weight for path in (out, again))
    assert (first.pattern, first.precision) == (second.pattern, second.precision) == ("2:4", "int8")
    assert torch.equal(first.to_dense(), second.to_dense())
    assert "2:4 int8" in succeed("inspect", out)


@pytest.mark.parametrize(("flag", "saved"), [("", None), ("--no-cuda-graph", False), ("--cuda-graph", True)])
@pytest.mark.usefixtures("untraced")
def test_a_file_made_on_a_cpu_rules_out_a_cuda_graph_only_on_request(out, flag, saved):
    succeed("optimize", MLP, ON_CPU, flag, "--pattern 2:4 -o", out)
    with safe_open(out, "pt") as file:
        assert json.loads(file.metadata()["zeroskip.manifest"])["acceleration"]["cuda_graph"] is saved


@pytest.mark.usefixtures("untraced")
def test_a_checkpoint_pruned_elsewhere_keeps_its_weights(tmp_path, out):
    model, x = small_mlp(), torch.randn(9, 12)
    prune.l1_unstructured(model[2], "weight", 0.8)
    torch.save(
        {"state_dict": {f"net.{name}": value for name, value in model.state_dict().items()}},
        tmp_path / "w.pt",
    )
    np.save(tmp_path / "x.npy", x.numpy())
    found = report(
        "optimize",
        MLP,
        ON_CPU,
        "--weights",
        tmp_path / "w.pt",
        "--calibration",
        tmp_path / "x.npy",
        "-o",
        out,
    )
    assert (found["pruning"], found["agreement"]) == (None, 1)
    assert (found["comparison"]["samples"], found["comparison"]["verdict"]) == (3, "fair")
    torch.testing.assert_close(zs.load(out, small_mlp)(x), model(x))
    assert torch.equal(zs.read_checkpoint(out)["2.weight"], model[2].weight)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pattern diagonal", "unknown pattern"),
        ("--pattern shuffled:64 --sparsity 75", "write 0.75"),
        ("--pattern shuffled:64", "needs a sparsity"),
        ("--sparsity 0.5", "needs a --pattern"),
        ("--pattern auto --speedup 1.2", "calibration"),
        ("--pattern 2:4 --method guess", "unknown method"),
        ("--pattern 2:4 --calibration absent", "absent, which does not exist"),
        ("--pattern 2:4 --weights absent.pt", "absent.pt, which does not exist"),
        ("--pattern 2:4 --device cuda:99", "no device"),
        ("--pattern 2:4 --input-shape 3,a", "as in 3,224,224"),
        ("--pattern 2:4 -o absent/out.safetensors", "cannot write"),
        ("--max-drop 1", "--max-drop needs --data"),
        ("--pattern 2:4 --label-column y", "--label-column needs --data"),
        ("--data . --max-drop 0 --pattern 2:4", "--pattern belongs to a recipe of your own, and --max-drop"),
        ("--data . --train . --precision int8", "--precision belongs"),
        ("--data . --sparsity 0", "--sparsity needs a --pattern"),
        ("--calibration . --minutes 1", "Give its path as --data"),
        ("--data . --max-drop nan", "0 or more"),
        ("--data . --minutes 0", "positive number"),
        ("--data . --epochs 2", "--epochs needs --train"),
        ("--data . --train absent", "--train names absent"),
        ("--pattern 2:4 -o .", "it is a folder"),
    ],
)
def test_arguments_are_checked_before_the_model_is_opened(out, flags, cause):
    assert cause in error("optimize no_such_module:factory -o", out, flags)
    assert not out.exists()


def test_later_faults_leave_the_old_file(tmp_path, out):
    out.write_bytes(b"old")
    torch.save(small_cnn().state_dict(), tmp_path / "cnn.pt")
    command = ("optimize", MLP, ON_CPU, "-o", out)
    assert "is not pruned" in error(*command)
    assert "batch of shape [4, 7]" in error(*command, "--pattern 2:4 --input-shape 7")
    assert "matches nothing" in error(*command, "--pattern 2:4 --exclude head")
    assert "does not fit this model" in error(*command, "--weights", tmp_path / "cnn.pt")
    assert "would replace" in error(*command, "--weights", out)
    assert out.read_bytes() == b"old"
