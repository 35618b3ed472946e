"""Every 2:4 kernel compiles for the GPUs that it serves, with no GPU here."""

import pytest
import torch
import torch.nn.functional as F
from compile_checks import assert_compiles_cleanly

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._kernels.mma.choice import DIRECT_CONFIGS, TILED_CONFIGS, WARP_CONFIGS, WARPGROUP_CONFIGS
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.mma.weight import in_whole_words
from zeroskip._kernels.problem import ACTIVATIONS, Problem
from zeroskip._runtime.gpu import Gpu

A10 = Gpu("A10", (8, 6), 72, 99 * 1024, 6 << 20)


@pytest.fixture(autouse=True)
def _on_an_a10(monkeypatch):
    monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda device: A10)


def problem(dtype=torch.float16, activation="relu"):
    return Problem(None, None, dtype, torch.device("cpu"), activation=activation)


@pytest.mark.parametrize(
    "config", [*WARPGROUP_CONFIGS, Warpgroup(64, 16, blocks=3, step_bytes=256, splits=4)], ids=str
)
def test_warpgroup(config):
    assert config.memory(problem()).stages >= 3
    variant = config.variant(problem(), FEATURE_MAJOR_Y=config.input == "gathered")
    assert_compiles_cleanly(variant, "sm_90a", "HGMMA.SP")


@pytest.mark.parametrize("config", WARP_CONFIGS[::2], ids=str)
def test_warp(config):
    assert config.shared_bytes(problem()) + 16 * config.rows <= A10.shared_bytes
    assert_compiles_cleanly(config.variant(problem()), "sm_80", "HMMA.SP.16832")


@pytest.mark.parametrize("config", [*TILED_CONFIGS, *DIRECT_CONFIGS[3::5]], ids=str)
def test_tiled_and_direct(config):
    assert_compiles_cleanly(config.variants(problem())[-1], "sm_86", "HMMA.SP.16832")


@pytest.mark.parametrize("channels", [6, 72])
def test_taps_in_whole_words_hold_the_same_weights(channels):
    weight = torch.randn(9, channels, 2, 3).half()
    weight *= zs.mask(weight, "2:4")
    padded = in_whole_words(store(weight, "2:4"))
    padded.validate()
    assert torch.equal(padded.to_dense(), F.pad(weight, (0, 0, 0, 0, 0, -channels % 64)))


@pytest.mark.parametrize("activation", ACTIVATIONS[2:])
def test_bfloat16_and_smooth_activations(activation):
    smooth = problem(torch.bfloat16, activation)
    assert_compiles_cleanly(WARPGROUP_CONFIGS[0].variant(smooth, FEATURE_MAJOR_Y=True), "sm_90a", "F32.BF16")
    assert_compiles_cleanly(TILED_CONFIGS[3].variants(smooth)[0], "sm_89", "F32.BF16")
