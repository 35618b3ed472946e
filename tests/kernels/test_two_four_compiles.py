"""Every 2:4 kernel compiles for the GPUs that it serves, with no GPU here."""

import pytest
import torch
from compile_checks import assert_compiles_cleanly

from zeroskip._kernels.mma.choice import WARP_CONFIGS, WARPGROUP_CONFIGS
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.problem import ACTIVATIONS, Problem

SMALLEST_SHARED_MEMORY = 99 * 1024


def problem(dtype=torch.float16, activation="relu"):
    return Problem(None, None, dtype, torch.device("cpu"), activation=activation)


@pytest.mark.parametrize(
    "config", [*WARPGROUP_CONFIGS, Warpgroup(64, 16, blocks=3, step_bytes=256, splits=4)], ids=str
)
def test_warpgroup(config):
    assert config.memory(problem()).stages >= 3
    variant = config.variant(problem(), FEATURE_MAJOR_Y=config.input == "gathered")
    assert_compiles_cleanly(variant, "sm_90a", "HGMMA.SP")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("config", WARP_CONFIGS, ids=str)
def test_warp(config, architecture):
    assert config.shared_bytes(problem()) + 16 * config.rows <= SMALLEST_SHARED_MEMORY
    assert_compiles_cleanly(config.variant(problem()), architecture, "HMMA.SP.16832")


@pytest.mark.parametrize("activation", ACTIVATIONS[2:])
def test_bfloat16_and_smooth_activations(activation):
    smooth = problem(torch.bfloat16, activation)
    assert_compiles_cleanly(WARPGROUP_CONFIGS[0].variant(smooth, FEATURE_MAJOR_Y=True), "sm_90a", "F32.BF16")
    assert_compiles_cleanly(WARP_CONFIGS[0].variant(smooth), "sm_89", "F32.BF16")
