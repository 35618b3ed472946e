"""How the pipelined kernel is staged and chosen in half precision, on a GPU that is only described."""

import pytest
import torch
from layer_cases import Case, in_layout, vector_mask

from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.layout import strides_for
from zeroskip._kernels.problem import Convolution
from zeroskip._kernels.staging import Staging
from zeroskip._kernels.vector import choice
from zeroskip._kernels.vector.pipelined import pipelined_configs
from zeroskip._kernels.vector.unfolded import Unfolded
from zeroskip._ops.operation import describe
from zeroskip._runtime import nvrtc
from zeroskip._runtime.gpu import Gpu

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
PADDED = Convolution((1, 1), (1, 1))


@pytest.fixture(autouse=True)
def _on_an_h100(monkeypatch):
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    monkeypatch.setattr(choice, "_ranked", choice._ranked.__wrapped__)
    monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda device: H100)


def call_of(case):
    weight = store(vector_mask(case.weight, 64, 0.25, shuffled=False).half(), "vector:64")
    x = in_layout(torch.empty(case.x, dtype=torch.half), case.layout)
    return choice.flattened(describe(case.operation, x, weight)), weight


@pytest.mark.parametrize(
    ("case", "x_strides"),
    [
        (Case((1000, 64), (64, 64)), None),
        (Case((1001, 64), (64, 64)), (1, 1024, 0, 0)),
        (Case((24, 8, 5, 5), (64, 8, 3, 3), PADDED), None),
        (Case((13, 8, 5, 5), (64, 8, 3, 3), PADDED), (1, 400, 80, 16)),
        (Case((3, 8, 7, 7), (64, 8, 1, 1)), (1, 160, 0, 0)),
    ],
)
def test_a_feature_major_layer_stages_only_an_input_that_has_no_runs(case, x_strides):
    x, y = choice.staging_for(call_of(case)[0], pipelined_configs(64)[0])
    assert (x and x.strides, y) == (x_strides, None)


def test_a_small_odd_batch_unfolds_only_the_columns_of_its_filter():
    problem, weight = call_of(Case((3, 256, 32, 32), (256, 256, 3, 3), PADDED))
    config = FAMILIES["vector"].configs(problem, weight)[0]
    assert isinstance(config, Unfolded)
    assert config.by_lines
    assert choice.staging_for(problem, config) == Staging()


@pytest.mark.parametrize(("tokens", "pitch"), [(5, 5), (17, 24), (65, 80), (500, 512), (513, 576)])
def test_new_rows_of_tokens_start_on_sectors_or_cache_lines(tokens, pitch):
    assert strides_for((tokens, 32), "feature_major", is_linear=True) == (1, pitch)
