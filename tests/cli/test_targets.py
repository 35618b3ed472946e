"""No command writes over, or hides, what it reads."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from command_line import error

import zeroskip as zs

OPTIMIZE = "optimize --pattern 2:4"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("run", "own", "hf", "photos"):
        Path(folder).mkdir()
    state = {"weight": torch.ones(2, 2)}
    safetensors.torch.save_file(state, "run/best.safetensors")
    safetensors.torch.save_file(state, "hf/part.safetensors")
    Path("hf/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"weight": "part.safetensors"}})
    )
    zs.save(torch.nn.Linear(2, 2), "own/pruned.safetensors")
    for name in ("net.py", "helper.py", "hf/config.json", "hf/vocab.txt", "photos/a.png", "text.html"):
        Path(name).write_text("{}")
    Path("link.png").symlink_to("run/best.safetensors")
    os.mkfifo("pipe")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{OPTIMIZE} net.py:build -o net.py", "replace an input"),
        (f"{OPTIMIZE} net:build -o helper.py", "did not save"),
        (f"{OPTIMIZE} net:build -o run/best.safetensors", "did not save"),
        (f"{OPTIMIZE} net:build --weights own -o run/../own/pruned.safetensors", "replace an input"),
        (f"{OPTIMIZE} net:build --weights run -o run/other.safetensors", "would hide"),
        (f"{OPTIMIZE} net:build --weights hf/part.safetensors -o hf/model.safetensors", "would hide"),
        (f"{OPTIMIZE} net:build --calibration photos -o photos/a.png", "did not save"),
        (f"{OPTIMIZE} net:build --calibration text.html -o out --report text.html", "replace an input"),
        (f"{OPTIMIZE} net:build -o pipe", "not a regular file"),
        (f"{OPTIMIZE} hf -o hf/part.safetensors", "replace an input"),
        (f"{OPTIMIZE} hf -o hf/vocab.txt", "did not save"),
        (f"{OPTIMIZE} hf -o hf/model.safetensors", "would hide"),
        ("inspect net:build --weights run --plot link.png", "replace an input"),
    ],
)
def test_an_input_is_never_the_output(command, cause):
    assert cause in error(command)


@pytest.mark.parametrize("flags", ["-o own/pruned.safetensors", "--weights hf -o hf/pruned.safetensors"])
def test_an_earlier_result_or_a_harmless_name_will_do(flags):
    assert "No module named" in error(OPTIMIZE, "no_such_module:build", flags)


@pytest.mark.parametrize(
    "reading", ["zs.load(FILE, model)", "model.load_state_dict(zs.read_checkpoint(FILE))"]
)
def test_a_result_that_the_factory_reads_is_an_input(reading):
    lines = ["import torch, zeroskip as zs", "FILE = 'own/pruned.safetensors'", "def build():"]
    lines += ["    model = torch.nn.Linear(2, 2)", f"    {reading}", "    return model"]
    Path("resuming.py").write_text("\n".join(lines))
    assert "replace an input" in error(OPTIMIZE, "resuming.py:build -o own/pruned.safetensors")
