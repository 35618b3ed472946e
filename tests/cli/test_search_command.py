"""`zeroskip optimize --data`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import MLP, error, report, run, shade_model, small_mlp
from PIL import Image

import zeroskip as zs

pytestmark = pytest.mark.usefixtures("untraced")
SHADES = "command_line:shade_model --input-shape 1,8,8 --batch 16"


@pytest.fixture(scope="module")
def shades(tmp_path_factory):
    """A tenth of the images are in the wrong folder."""
    root, random = tmp_path_factory.mktemp("shades"), np.random.default_rng(0)
    for kind, name in enumerate(("dark", "light")):
        (root / name).mkdir()
        for index in range(60):
            pixels = random.integers(0, 60, (8, 8), np.uint8) + 180 * (kind ^ (index < 6))
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_search_reports_and_saves_what_it_chose(shades, tmp_path, device):
    out, page = tmp_path / "out.safetensors", tmp_path / "out.html"
    flags = f"--max-drop 5 --goal memory --no-compile --json --device {device}"
    finished = run("optimize", SHADES, flags, "--data", shades, "-o", out, "--report", page)
    found = json.loads(finished.output)
    search, score = found["search"], found["score"]
    assert "in sorted order, as ImageFolder does: dark is class 0, light is class 1" in finished.errors
    assert (score["name"], search["max_drop"], search["goal"]) == ("top-1", 5, "memory")
    assert 85 <= score["reference"] <= 95
    assert search["chosen"]["bytes"] < search["dense_bytes"]
    loaded = zs.load(out, shade_model, device="cpu", dtype=torch.float32)
    assert loaded[1].weight.precision == search["chosen"]["precision"]
    assert loaded(torch.tensor([-2.0, 2]).view(2, 1, 1, 1).expand(2, 1, 8, 8)).argmax(1).tolist() == [0, 1]
    text = page.read_text()
    assert text.count("<svg") == 1
    assert all(f">{recipe['name']}</td>" in text for recipe in search["recipes"])
    assert f"<b>{score['value']:.2f}</b>" in text


def test_a_recipe_is_calibrated_on_data_and_scored_on_the_rest(shades, tmp_path):
    flags = "--precision int8 --samples 20 --device cpu --data"
    found = report("optimize", SHADES, flags, shades, "-o", tmp_path / "out.safetensors")
    assert (found["search"], found["quantization"]["method"]) == (None, "second-order")
    assert (found["score"]["name"], found["score"]["samples"]) == ("top-1", 100)
    assert 88 <= found["score"]["value"] <= 92


def test_the_flags_reach_the_search_and_bad_data_does_not(tmp_path, monkeypatch):
    calls = []

    def stop(model, data, **options):
        calls.append((model, list(data), options))
        raise zs.ZeroskipError("reached")

    monkeypatch.setattr(zs, "optimize", stop)
    np.save(data := tmp_path / "x.npy", np.ones((9, 12)))
    np.save(wrong := tmp_path / "wrong.npy", np.ones((9, 7)))
    command = ("optimize", MLP, "--device cpu --batch 4 --data", data, "-o")
    assert "would replace an input" in error(*command, wrong, "--train", wrong)
    assert "shape [1, 7]" in error(*command, tmp_path / "out", "--train", wrong)
    assert not calls
    error(*command, tmp_path / "out", "--dtype bfloat16 --minutes 9 --epochs 2 --exclude 0 --train", data)
    ((model, batches, options),) = calls
    assert (model[0].weight.dtype, options["example"].shape) == (torch.bfloat16, (4, 12))
    assert [len(batch) for batch in batches] == [len(batch) for batch in options["train"]] == [4, 4, 1]
    assert (options["epochs"], options["exclude"]) == (2, ["0"])
    assert 0 < options["minutes"] < 9


TWO_RANKS = """
import os, sys
import torch._dynamo, zeroskip._cli
zeroskip._graph.acceleration.observe_graphs = lambda *_: []
zeroskip._optimize.search.Search.run = lambda _: None
child = os.fork()  # The imports take longer than the search.
os.environ["RANK"] = os.environ["LOCAL_RANK"] = rank = str(int(child == 0))
try:
    zeroskip._cli.main([word.format(rank=rank) for word in sys.argv[1:]])
finally:
    assert not child or os.waitpid(child, 0)[1] == 0
"""


def test_of_two_ranks_only_the_first_prints_and_writes(tmp_path):
    for name in ("data", "train"):
        np.save(tmp_path / name, torch.randn(48, 12).numpy())
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    paths = os.pathsep.join(str(Path(file).parents[1]) for file in (zs.__file__, __file__))
    flags = "--data data.npy --train train.npy --epochs 1 --max-drop 50 --goal memory --device cpu --json"
    finished = subprocess.run(
        [sys.executable, "-c", TWO_RANKS, "optimize", MLP, *flags.split(), "-o", "{rank}.safetensors"],
        env={**os.environ, **meeting, "PYTHONPATH": paths},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["output"] == "0.safetensors"
    assert finished.stderr.count("train.npy holds") == 1
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["0.safetensors"]
    assert zs.load(tmp_path / "0.safetensors", small_mlp)(torch.ones(1, 12)).isfinite().all()
