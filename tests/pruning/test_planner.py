import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pruning_models import has_state, mlp, state
from torch import nn

import zeroskip as zs
from zeroskip import _api
from zeroskip._formats.patterns import parse_pattern
from zeroskip._pruning import Timings
from zeroskip._pruning.planner import DENSE, Option, allocate


class TwoBranches(nn.Module):
    """The output hardly depends on `faint`. `coarse` has a sixteenth of the multiplies."""

    def __init__(self):
        super().__init__()
        self.loud, self.faint, self.coarse = (nn.Conv2d(64, 16, 1, stride) for stride in (1, 1, 4))

    def forward(self, x):
        return (self.loud(x) + 0.01 * self.faint(x)).flatten(1) + self.coarse(x).flatten(1).repeat(1, 16)


@pytest.mark.parametrize("pattern", ["unstructured", "shuffled:8"])
def test_a_budget_counts_multiplies_and_falls_on_the_layers_that_matter_least(pattern):
    report = zs.prune(
        TwoBranches(), pattern, 0.6, budget=True, calibration=torch.randn(64, 64, 4, 4), include="*"
    )
    loud, faint, coarse = (layer.sparsity for layer in report.layers)
    assert faint > 0.9 > loud > coarse
    assert report.multiplies_saved == pytest.approx((16 * loud + 16 * faint + coarse) / 33)
    assert 0.599 <= report.multiplies_saved <= 0.62


def test_a_budget_for_two_of_four_chooses_layers():
    report = zs.prune(
        TwoBranches(), "2:4", 0.2, budget=True, calibration=torch.randn(64, 64, 4, 4), include="*"
    )
    assert [layer.pattern for layer in report.layers] == ["dense", "2:4", "dense"]


def measure(model, batch, **_):
    """Vectors speed up layer 2, 2:4 speeds up layer 4, and nothing helps layer 6."""

    def layer_time(name, pattern, sparsity):
        if pattern.kind == "dense":
            return 10.0
        return {("2", "shuffled"): 11 - 10 * sparsity, ("4", "2:4"): 6.0, ("6", "2:4"): 12.0}.get(
            (name, pattern.kind), math.inf
        )

    return Timings([parse_pattern("shuffled:16"), parse_pattern("2:4")], layer_time, 10.0, lambda model: 1.25)


@pytest.fixture
def _known_times(monkeypatch):
    monkeypatch.setattr(_api, "timings_for_pruning", measure)


@pytest.mark.usefixtures("_known_times")
def test_auto_meets_the_speedup_with_the_patterns_that_pay():
    model = mlp(8, 256, 32, 32, 32, 4)
    report = zs.prune(model, "auto", speedup=1.2, calibration=torch.randn(256, 8))
    assert [layer.pattern for layer in report.layers] == ["dense", "shuffled:16", "2:4", "dense", "dense"]
    assert report.layers[3].reason == "no pattern is faster than dense"
    assert (model[2].weight != 0).sum(1).tolist() == [64] * 32
    assert (report.speedup, report.notes) == (1.25, [])


def test_auto_reports_what_the_pruned_model_measures_on_a_batch_of_median_size(monkeypatch):
    def disappointing(model, batch, **_):
        assert len(batch) == 32
        # The layers' times add up to 60, so this baseline alone would pass for a gain of 1.1.
        return replace(
            measure(model, batch), baseline=66.0, speedup_of=lambda each: 1 + (each[2].weight == 0).any() / 50
        )

    monkeypatch.setattr(_api, "timings_for_pruning", disappointing)
    batches = [torch.randn(count, 8) for count in (1, 32, 32, 64, 32)]
    report = zs.prune(mlp(8, 256, 32, 32, 32, 4), "auto", speedup=1.1, calibration=batches)
    assert report.speedup == pytest.approx(1.02)
    assert "short of the 1.1x" in report.notes[0]


@pytest.mark.usefixtures("_known_times")
def test_auto_chooses_only_among_the_candidates():
    model, x = mlp(8, 256, 32, 32, 32, 4), torch.randn(256, 8)
    report = zs.prune(model, "auto", speedup=1.05, candidates=["shuffled:8"], calibration=x)
    assert [layer.pattern for layer in report.layers] == ["dense", "shuffled:8", "dense", "dense", "dense"]


@pytest.mark.usefixtures("_known_times")
def test_auto_says_what_can_be_reached_and_changes_nothing():
    model = mlp(8, 256, 32, 32, 32, 4)
    before = state(model)
    with pytest.raises(zs.ZeroskipError, match=r"speed-up of 2 cannot be met.*reach 1\.24"):
        zs.prune(model, "auto", speedup=2, calibration=torch.randn(16, 8))
    assert has_state(model, before)


options = st.builds(Option, st.just(DENSE), st.integers(1, 20), st.integers(0, 20))


@settings(max_examples=50)
@given(st.lists(st.lists(options, min_size=1, max_size=4), min_size=1, max_size=4), st.integers(0, 30))
def test_an_allocation_fits_and_nothing_as_cheap_does_much_less_harm(menus, room):
    limit = sum(min(option.cost for option in menu) for menu in menus) + room
    chosen = allocate(menus, limit)
    assert sum(option.cost for option in chosen) <= limit
    best = min(
        sum(x.harm for x in plan) for plan in itertools.product(*menus) if sum(x.cost for x in plan) <= limit
    )
    one_step = max(max(x.harm for x in menu) - min(x.harm for x in menu) for menu in menus)
    assert sum(option.harm for option in chosen) <= best + one_step
