"""Runs the command line inside the test's process, and models for it to open."""

import contextlib
import io
import json
import shlex
from typing import NamedTuple

import pytest
import torch
from torch import nn

from zeroskip._cli import main


class Finished(NamedTuple):
    code: int
    output: str
    errors: str


def run(*words):
    """Strings are split as by a shell, and paths are taken whole."""
    arguments = [
        part for word in words for part in (shlex.split(word) if isinstance(word, str) else [str(word)])
    ]
    output, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as stop,
    ):
        main(arguments)
    return Finished(stop.value.code, output.getvalue(), errors.getvalue())


def succeed(*words):
    finished = run(*words)
    assert finished.code == 0, finished
    return finished.output


def report(*words):
    return json.loads(succeed(*words, "--json"))


def error(*words):
    finished = run(*words)
    assert (finished.code, finished.output) == (1, ""), finished
    return finished.errors.partition("Error: ")[2]


def small_cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 64), nn.Flatten(), nn.Linear(64 * 64, 10))


def small_mlp():
    return nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 5))


def shade_model():
    """It says class 1 for a bright image."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    nn.init.uniform_(model[1].weight, 0, 0.1)
    nn.init.constant_(model[3].weight[0], 0)
    nn.init.constant_(model[3].weight[1], 1)
    nn.init.constant_(model[3].bias[0], 9)
    return model


CNN = "command_line:small_cnn --input-shape 3,8,8"
MLP = "command_line:small_mlp"
