"""The planner's choices, under kernel times that the tests dictate."""

import json

import pytest
import torch
from model_cases import GatedMlp, assert_same, call, images, layers_of, pruned, steer, tiny_resnet
from torch import nn

import zeroskip as zs
from zeroskip._graph import acceleration, timing
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.dense import DenseFamily


class StandIn(DenseFamily):
    """Takes the vector family's place on a CPU."""

    name = "vector"

    def refusal(self, problem, weight):
        if weight.format != "vector":
            return "not a vector"
        return "seven is unlucky" if problem.x.shape[0] == 7 else None


@pytest.fixture(autouse=True)
def _two_families(monkeypatch):
    for name in set(FAMILIES) - {"dense"}:
        monkeypatch.delitem(FAMILIES, name)
    monkeypatch.setitem(FAMILIES, "vector", StandIn())


@pytest.fixture(scope="module", autouse=True)
def _order_restored():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


def times(vector, dense=lambda *_: 10.0):
    return lambda operation, x, *_: (vector if operation.kernel == "vector" else dense)(operation, x)


@pytest.mark.parametrize("best", ["feature_major", "channels_last"])
def test_the_fastest_layout_wins(monkeypatch, best):
    steer(monkeypatch, "any", times(lambda operation, _: 1.0 if operation.layout == best else 5.0))
    model = tiny_resnet()
    fast = zs.accelerate(model, images())
    assert {layer.layout for layer in zs.explain(fast).layers[:-1]} == {best}
    assert_same(fast, model, images(3))


def test_an_unpruned_stem_runs_on_a_sparse_kernel_and_says_so(monkeypatch):
    monkeypatch.setitem(FAMILIES, "cpu", StandIn())
    steer(monkeypatch)
    stem = layers_of(zs.accelerate(tiny_resnet(), images()))["stem.0"]
    assert (stem.pattern, stem.kernel, stem.fused) == ("dense", "cpu", ("batch_norm", "relu", "max_pool"))
    assert "not pruned" in stem.reason


def test_speed_keeps_dense_where_memory_packs(monkeypatch):
    steer(monkeypatch, "any", times(lambda *_: 20.0))
    model, x = pruned(GatedMlp()), torch.randn(4, 32)
    speed, memory = (zs.accelerate(model, x, goal=goal) for goal in ("speed", "memory"))
    assert type(speed.up) is nn.Linear
    assert "forward" not in vars(speed)
    assert "vector took 2.00x as long" in layers_of(speed)["up"].reason
    assert layers_of(memory)["up"].reason == "packed to save memory, though dense is faster"
    assert (layers_of(memory)["up"].microseconds, layers_of(memory)["up"].dense_microseconds) == (20, 10)
    assert zs.explain(memory).bytes < 0.65 * zs.explain(speed).bytes == 0.65 * zs.explain(memory).dense_bytes


def test_memory_passes_over_a_kernel_that_keeps_a_large_copy(monkeypatch):
    class Hoards(StandIn):
        def prepare(self, problem, weight, config):
            weight.derive("copy", weight.to_matrix)
            return super().prepare(problem, weight, config)

    monkeypatch.setitem(FAMILIES, "vector", Hoards())
    steer(monkeypatch)
    model, x = pruned(nn.Linear(256, 256)), torch.randn(4, 256)
    fast = zs.accelerate(model, x, goal="memory")
    assert_same(fast, model, x)
    assert zs.explain(fast).layers[0].reason == "unpacked on each call: no faster kernel keeps it small"
    assert zs.explain(fast).bytes < 0.6 * zs.explain(fast).dense_bytes


@pytest.mark.parametrize("further", [1, torch.randn(1, 32)])
def test_tune_for_keeps_two_forms(monkeypatch, further):
    steer(monkeypatch, tune=times(lambda _, x: 1.0 if len(x) < 4 else 20.0))
    model = pruned(nn.Linear(32, 32))
    fast = zs.accelerate(model, torch.randn(100, 32), tune_for=[further])
    assert "vector at other sizes" in zs.explain(fast).layers[0].reason
    assert set(fast._forms) == {"sparse", "dense"}
    monkeypatch.setattr(timing, "tune", None)  # An unseen size is not timed.
    for tokens, form in ((2, "sparse"), (9, "sparse"), (11, None), (500, None)):
        [each.plans.clear() for each in fast._forms.values()]
        assert_same(fast, model, torch.randn(tokens, 32))
        assert [name for name, each in fast._forms.items() if each.plans] == ([form] if form else [])


def test_a_size_that_the_chosen_kernel_refuses_still_runs(monkeypatch):
    steer(monkeypatch)
    model = pruned(GatedMlp())
    assert_same(zs.accelerate(model, torch.randn(4, 32)), model, torch.randn(7, 32))


def test_a_plan_that_loses_as_a_whole_is_given_up(monkeypatch):
    steer(monkeypatch)
    monkeypatch.setattr(acceleration, "clock_microseconds", lambda *_: [1.1, 1.0])
    monkeypatch.setattr(timing.Trial, "time_by_the_clock", lambda *_: (1.0, 2.0))
    model = tiny_resnet()
    fast, x = zs.accelerate(model, images()), images()
    assert {layer.kernel for layer in zs.explain(fast).layers} == {"dense"}
    assert "whole model is faster dense" in layers_of(fast)["blocks.0.conv1"].reason
    assert torch.equal(call(fast, x), call(model, x))


@pytest.mark.parametrize(
    ("races", "is_kept"),
    [
        ([[1.07, 1.15], [1.2, 1.0]], False),  # It won the first race only because dense was held up.
        ([[2.0, 1.0], [0.9, 1.0]], True),
        ([[1.02, 1.0]], False),
    ],
)
def test_a_close_race_goes_by_the_best_times_of_several(monkeypatch, races, is_kept):
    steer(monkeypatch)
    results = iter(races)
    monkeypatch.setattr(acceleration, "clock_microseconds", lambda *_: next(results, races[-1]))
    monkeypatch.setattr(timing.Trial, "time_by_the_clock", lambda *_: (1.0, 2.0))
    fast = zs.accelerate(tiny_resnet(), images())
    assert any(layer.packed for layer in zs.explain(fast).layers) == is_kept


def test_a_fusion_that_changes_the_result_is_dropped(monkeypatch):
    steer(monkeypatch)
    monkeypatch.setattr("zeroskip._nn.affine.Affine._compute", lambda self: (self.norm.running_var,) * 2)
    model = tiny_resnet()
    fast = zs.accelerate(model, images())
    assert "Nothing is fused" in str(zs.explain(fast))
    assert_same(fast, model, images())


@pytest.mark.parametrize("goal", ["speed", "memory"])
def test_with_the_real_timer(goal):
    model = tiny_resnet()
    fast = zs.accelerate(model, images(), goal=goal, tune_for=[1])
    report = zs.explain(fast)
    assert_same(fast, model, images(3))
    assert all(layer.microseconds > 0 and layer.dense_microseconds > 0 for layer in report.layers)
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["sparsity"] == 0.5
    assert "blocks.1.down.0" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": "fast"}, "unknown goal 'fast'"),
        ({"tune_for": [0]}, "tune_for holds 0"),
        ({"tune_for": "16"}, "tune_for holds"),
        ({"example": "photo.jpg"}, "the example is a str"),
        ({"example": torch.ones(2, 5)}, "failed on the example"),
        ({"example": torch.ones(2, 32).half()}, "in its dtype"),
        ({"model": {}}, "must be a torch.nn.Module"),
        ({"model": nn.Linear(32, 32, device="meta")}, "meta device"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.accelerate(**{"model": GatedMlp(), "example": torch.ones(2, 32)} | arguments)


def test_a_plain_model_cannot_be_explained_nor_an_accelerated_one_pruned():
    with pytest.raises(zs.ZeroskipError, match="not accelerated"):
        zs.explain(GatedMlp())
    with pytest.raises(zs.ZeroskipError, match="to_dense"):
        zs.prune(zs.accelerate(GatedMlp(), torch.ones(2, 32)), "2:4")
