"""The planner's choices, under kernel times that the tests dictate."""

import json

import pytest
import torch
from model_cases import (
    GatedMlp,
    TinyResNet,
    assert_same,
    call,
    calls_in,
    dictate_times,
    images,
    layers_of,
    pruned,
    tiny_resnet,
)
from torch import nn

import zeroskip as zs
from zeroskip._graph import planning, timing
from zeroskip._graph.acceleration import accelerate_loaded
from zeroskip._graph.forms import Option, best_option
from zeroskip._graph.record import make_plain, record_of
from zeroskip._graph.timing import Timing
from zeroskip._io.request import Request
from zeroskip._kernels import FAMILIES
from zeroskip._ops.dispatch import choice_for


def times(sparse=lambda *_: 1.0, dense=10.0):
    return lambda operation, x, *_: dense if operation.kernel == "dense" else sparse(operation, x)


@pytest.mark.parametrize("best", ["feature_major", "channels_last"])
def test_the_fastest_layout_wins(monkeypatch, best):
    dictate_times(monkeypatch, times(lambda operation, _: 1.0 if operation.layout == best else 5.0))
    model = tiny_resnet()
    fast = zs.accelerate(model, images())
    assert {layer.layout for layer in zs.explain(fast).layers[:-1]} == {best}
    assert_same(fast, model, images(3))


def test_an_unpruned_stem_runs_on_a_sparse_kernel_and_says_so(monkeypatch):
    dictate_times(monkeypatch, times())
    stem = layers_of(zs.accelerate(tiny_resnet(), images()))["stem.0"]
    assert (stem.pattern, stem.kernel, stem.fused) == ("dense", "cpu", ("batch_norm", "relu", "max_pool"))
    assert "not pruned" in stem.reason


def test_speed_keeps_dense_where_memory_packs(monkeypatch):
    dictate_times(monkeypatch, times(lambda *_: 20.0))
    model, x = pruned(GatedMlp()), torch.randn(4, 32)
    speed, memory = (zs.accelerate(model, x, goal=goal) for goal in ("speed", "memory"))
    assert type(speed.up.weight) is nn.Parameter
    assert "cpu took 2.00x as long" in layers_of(speed)["up"].reason
    assert layers_of(memory)["up"].reason == "packed to save memory, though dense is faster"
    assert (layers_of(memory)["up"].microseconds, layers_of(memory)["up"].dense_microseconds) == (20, 10)
    assert zs.explain(speed).bytes == zs.explain(memory).dense_bytes
    assert memory.up.weight.nbytes < 0.65 * speed.up.weight.nbytes


def test_a_loaded_model_can_stay_packed_where_dense_is_faster_and_trains_again(monkeypatch):
    dictate_times(monkeypatch, times(lambda *_: 20.0))
    model, x = pruned(GatedMlp()), torch.randn(4, 32)
    fast = zs.accelerate(model, x, goal="memory", compile=False)
    request = record_of(fast).request._replace(goal="speed")
    make_plain(fast, keeps_packed=True)
    accelerate_loaded(fast, request, keeps_packed=True)
    assert all(layer.packed for layer in zs.explain(fast).layers)
    assert_same(fast, model, x)
    assert all(each.requires_grad for each in zs.to_dense(fast).parameters())


def test_memory_passes_over_a_kernel_that_keeps_a_large_copy(monkeypatch):
    dictate_times(monkeypatch, times())
    model, x = pruned(nn.Linear(256, 256), "unstructured", 0.5), torch.randn(4, 256)
    fast = zs.accelerate(model, x, goal="memory")
    assert_same(fast, model, x)
    assert zs.explain(fast).layers[0].reason == "unpacked on each call: no faster kernel keeps it small"
    assert zs.explain(fast).bytes < 0.6 * zs.explain(fast).dense_bytes


@pytest.mark.parametrize(("gain", "forms"), [(1.3, 1), (4.0, 2)])
def test_a_large_layer_keeps_a_second_form_only_for_real_speed(monkeypatch, gain, forms):
    # cuSPARSELt's part is played by the CPU's kernel, and the kernel that keeps no copy by unpacking.
    def microseconds(operation, x, weight, _):
        if operation.kernel == "cpu":
            return 10.0 / gain if len(x) > 1 else 10.0
        return 10.0 if weight.is_sparse else 20.0

    dictate_times(monkeypatch, microseconds)
    monkeypatch.setattr(planning, "FEWEST_WEIGHTS", 0)
    model = pruned(nn.Linear(256, 256), "unstructured", 0.5)
    fast = zs.accelerate(model, torch.randn(100, 256), tune_for=[1])
    for tokens in (1, 100, 3000):
        assert_same(fast, model, torch.randn(tokens, 256))
    (layer,) = zs.explain(fast).layers
    assert (layer.bytes == fast.weight.nbytes, "held once" in layer.reason) == (forms == 1, forms == 1)


def test_an_untimed_size_reuses_the_cpus_arrangement_where_memory_counts(monkeypatch):
    dictate_times(monkeypatch, times())
    model = pruned(nn.Linear(256, 256), "vector:16", 0.75)
    fast = zs.accelerate(model, torch.randn(300, 256), goal="memory")
    held = zs.explain(fast).bytes
    for tokens in (70, 130, 1000):
        assert_same(fast, model, torch.randn(tokens, 256))
    assert zs.explain(fast).bytes == held


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(("cuda_graph", "sizes"), [(None, {1, 16}), (True, {1, 16}), (False, {16})])
def test_a_model_that_generates_is_tuned_for_one_token_too(monkeypatch, cuda_graph, sizes):
    timed = set()
    dictate_times(monkeypatch, lambda _, x, *__: timed.add(x.numel() // x.shape[-1]) or 1.0)
    model = pruned(nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32)))
    model.can_generate = lambda: True
    loaded = accelerate_loaded(model, Request("speed", cuda_graph, True))
    assert timed == sizes
    assert not [note for note in zs.explain(loaded).notes if "Not tuned" in note]


@pytest.mark.parametrize(("step", "kept"), [(None, "dense"), (0, "sparse")])
def test_one_token_weighs_most_where_a_model_generates(step, kept):
    sparse, dense = (
        Option(tuple(Timing(form, form, each) for each in times), True)
        for form, times in (("sparse", (5.0, 15.0, 15.0)), ("dense", (10.0, 10.0, 10.0)))
    )
    assert best_option([sparse, dense], dense.timings, step, lambda _: 1).timings[0].form == kept


@pytest.mark.parametrize("further", [1, torch.randn(1, 32)])
def test_tune_for_keeps_two_forms(monkeypatch, further):
    dictate_times(monkeypatch, times(lambda _, x: 1.0 if len(x) < 4 else 20.0))
    model = pruned(nn.Linear(32, 32))
    fast = zs.accelerate(model, torch.randn(100, 32), tune_for=[further])
    assert "cpu at other sizes" in zs.explain(fast).layers[0].reason
    monkeypatch.setattr(timing, "tune", None)  # An unseen size is not timed.
    for tokens, kernel in ((2, "cpu"), (9, "cpu"), (11, "dense"), (500, "dense")):
        assert_same(fast, model, x := torch.randn(tokens, 32))
        assert choice_for(fast.weight.description, x.device, x.dtype, x.numel()).kernel == kernel


def test_a_size_that_the_chosen_kernel_refuses_still_runs(monkeypatch):
    dictate_times(monkeypatch, times())
    model = pruned(GatedMlp())
    fast = zs.accelerate(model, torch.randn(4, 32))
    monkeypatch.setattr(FAMILIES["cpu"], "refusal", lambda *_: "seven is unlucky")
    assert_same(fast, model, torch.randn(7, 32))
    assert layers_of(fast)["up"].kernel == "dense"


def test_a_plan_that_loses_as_a_whole_is_given_up_but_not_in_its_file(monkeypatch, tmp_path):
    dictate_times(monkeypatch, times(), lambda count: [*[1.1] * (count - 1), 1.0])
    model = tiny_resnet()
    fast, x = zs.accelerate(model, images()), images()
    assert {layer.kernel for layer in zs.explain(fast).layers} == {"dense"}
    assert "whole model is faster dense" in layers_of(fast)["blocks.0.conv1"].reason
    assert torch.equal(call(fast, x), call(model, x))
    zs.save(fast, tmp_path / "model")
    assert layers_of(zs.load(tmp_path / "model", TinyResNet))["blocks.0.conv1"].kernel == "cpu"


@pytest.mark.parametrize(("captured", "is_fused"), [(0.9, True), (0.99, False)])
def test_it_is_captured_only_where_that_gains(monkeypatch, captured, is_fused):
    dictate_times(monkeypatch, times(), lambda _: [1.0, captured, 2.0])
    fast = zs.accelerate(pruned(GatedMlp()), torch.randn(4, 32))
    assert ("forward" in vars(fast), bool(layers_of(fast)["down"].fused)) == (is_fused, is_fused)


def test_layers_that_read_one_token_are_stacked_and_held_once(monkeypatch):
    dictate_times(monkeypatch, times())
    model, x = pruned(GatedMlp()), torch.randn(1, 32)
    fast = zs.accelerate(model, x)
    assert "in one launch" in layers_of(fast)["up"].reason
    assert "stacked_layers" in calls_in(fast)
    assert len({each.weight.inner_values.untyped_storage().data_ptr() for each in (fast.gate, fast.up)}) == 1
    assert_same(fast, model, x)


def test_a_fusion_that_changes_the_result_is_dropped(monkeypatch):
    dictate_times(monkeypatch, times())
    monkeypatch.setattr("zeroskip._ops.batch_norm._plans", {})
    monkeypatch.setattr(
        "zeroskip._ops.batch_norm._terms_in_torch", lambda vectors, _: torch.cat(vectors[::5] * 2)
    )
    model = tiny_resnet()
    fast = zs.accelerate(model, images())
    assert "It is not fused" in str(zs.explain(fast))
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
