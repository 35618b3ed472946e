"""The Triton kernel on a CPU. Triton picks its interpreter on import, so these need their own process."""

import os
import subprocess
import sys

import pytest
import torch
from eight_bit_cases import Types, check_eight_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import ACTIVATIONS, Case, cases, check_family, vector_mask

from zeroskip._kernels.vector import choice

pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on loops under NumPy 2.4")

if os.environ.get("TRITON_INTERPRET") != "1":

    def test_under_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(
            command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout

else:

    @pytest.fixture(autouse=True)
    def _every_configuration(monkeypatch):
        monkeypatch.setattr(choice, "_WORTH_TIMING", torch.inf)

    @settings(max_examples=30)
    @given(cases(most_rows=40), st.sampled_from([4, 16, 32]), st.sampled_from([torch.float16, torch.float32]))
    def test_any_layer_matches_exactly(case, length, dtype):
        mask = vector_mask(case.weight, length, 0.3, uneven=True)
        check_family(
            "vector" if length >= 16 else "clasp",
            case,
            mask,
            f"shuffled:{length}",
            dtype,
            "cpu",
            integers=True,
        )

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("length", [64, 128])
    def test_epilogue(activation, length):
        case = Case(
            (24, 80), (200, 80), bias=True, scale=True, residual="feature_major", activation=activation
        )
        check_family("vector", case, vector_mask(case.weight, length, 0.5), None, torch.float16, "cpu")

    @pytest.mark.parametrize(
        "types", [Types("int8", torch.float32, True, True, "each"), Types(sample_scales="one")]
    )
    def test_int8(types):
        case = Case((3, 40, 4, 2), (40, 40, 1, 1), bias=True, residual="feature_major", activation="relu")
        check_eight_bits("vector", case, vector_mask(case.weight, 32, 0.5), "shuffled:32", types, "cpu")

    def test_a_weight_of_zeros_gives_the_bias():
        case = Case((8, 32), (32, 32), bias=True)
        check_family(
            "vector", case, torch.zeros(case.weight), "vector:16", torch.float32, "cpu", integers=True
        )
