"""How the vector family arranges, stages and chooses in eight bits, on GPUs that are only described."""

import pytest
import torch
from eight_bit_cases import Types, eight_bit_call
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, vector_mask

from zeroskip._formats.quantized import values_matrix
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Convolution
from zeroskip._kernels.staging import Staging
from zeroskip._kernels.vector import choice
from zeroskip._kernels.vector.groups import SLAB, in_slabs
from zeroskip._kernels.vector.pipelined import PipelinedBytes
from zeroskip._ops.operation import describe
from zeroskip._runtime import nvrtc
from zeroskip._runtime.gpu import Gpu

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
A100 = Gpu("A100", (8, 0), 108, 163 * 1024, 40 << 20)


def call_of(case, types, length=64, density=0.25):
    mask = vector_mask(case.weight, length, density, uneven=True)
    operation, x, weight, epilogue, _ = eight_bit_call(case, mask, f"shuffled:{length}", types, "cpu")
    return describe(operation, x, weight, epilogue), weight


@pytest.fixture
def on(monkeypatch):
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    monkeypatch.setattr(choice, "_ranked", choice._ranked.__wrapped__)
    return lambda gpu: monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda device: gpu)


@settings(max_examples=15)
@given(st.integers(1, 150), st.integers(1, 200), st.sampled_from([16, 64]), st.sampled_from([0, 0.3, 2]))
def test_slabs_hold_every_weight_where_the_product_reads_it(height, width, length, density):
    _, weight = call_of(Case((1, width), (height, width)), Types(), length, density)
    slabs, columns, starts = in_slabs(weight)
    k, row = torch.arange(SLAB), torch.arange(length)[:, None]
    places = row // 8 * 256 + k // 16 * 128 + row % 8 * 16 + k % 16
    gathered = k // 16 * 16 + k % 16 // 4 * 2 + k % 4 // 2 * 8 + k % 2
    matrix = torch.zeros(height + 1, width + 1, dtype=torch.int8)
    for group, rows in enumerate(weight.parts["rows"]):
        for first in range(starts[group], starts[group + 1], SLAB):
            matrix[rows[:, None], columns[first + gathered]] = slabs[first // SLAB].flatten()[places]
    assert torch.equal(matrix[:height, :width], values_matrix(weight))
    assert not matrix[:, width].any()


@pytest.mark.parametrize(("batch", "size", "run"), [(32, 3, 16), (24, 3, 8), (24, 1, 16), (3, 1, 16)])
def test_feature_major_images_are_read_in_place(on, batch, size, run):
    case = Case((batch, 16, 24, 24), (256, 16, size, size), Convolution(padding=(size // 2,) * 2))
    problem, weight = call_of(case, Types(rounds_output=True, sample_scales="each"))
    on(H100)
    config = next(
        each for each in FAMILIES["vector"].configs(problem, weight) if isinstance(each, PipelinedBytes)
    )
    assert config.run == run
    assert choice.staging_for(choice.flattened(problem), config) == Staging()


def test_a_staged_input_gets_rows_of_whole_cache_lines(on):
    problem, _ = call_of(Case((1000, 64), (64, 64), layout="standard"), Types())
    x, _ = choice.staging_for(problem, PipelinedBytes(64, 128, 1, 64, 2, run=16))
    assert (x.shape[0], x.strides[1]) == (1000, 1024)


@pytest.mark.parametrize(("gpu", "saves_memory"), [(A100, False), (H100, True)])
def test_the_kernel_that_copies_the_weight_needs_hopper_and_room(on, gpu, saves_memory):
    problem, weight = call_of(Case((1024, 64), (256, 64)), Types())
    weight.saves_memory = saves_memory
    on(gpu)
    configs = FAMILIES["vector"].configs(problem, weight)
    assert configs
    assert not FAMILIES["vector"].is_promising(problem, weight)
    assert not any(isinstance(each, PipelinedBytes) for each in configs)


def test_what_cannot_run_in_eight_bits_says_why(on):
    case = Case((16, 64), (64, 64))
    in_fp8, short = call_of(case, Types("fp8")), call_of(case, Types(), length=8)
    on(A100)
    assert "sm_89" in FAMILIES["vector"].refusal(*in_fp8)
    assert "int8" in FAMILIES["clasp"].refusal(*short)
