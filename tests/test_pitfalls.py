"""Inputs that have tripped the users of other sparse libraries, on each device.

Copies, the compiler, `nn.MultiheadAttention`, a mask along the wrong axis, the search's time limit and the
estimate before pruning are tested with their own parts.
"""

import pytest
import torch
from model_cases import assert_same, call, dictate_times, layers_of, pruned
from torch import nn

import zeroskip as zs
from zeroskip._kernels import FAMILIES
from zeroskip._ops.dispatch import choice_for
from zeroskip._runtime.gpu import Gpu

PATTERNS = [("unstructured", 0.8), ("2:4", None), ("shuffled:32", 0.5)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A tensor with the device and the dtype to test in."""
    return torch.empty(0, device=request.param, dtype=torch.float32 if request.param == "cpu" else torch.half)


def assert_close(fast, model, x):
    assert_same(fast, model, x, 1e-4 if x.dtype == torch.float32 else 5e-3)


def test_a_kernel_that_loses_by_the_clock_is_not_used(monkeypatch, place):
    dictate_times(
        monkeypatch,
        lambda operation, *_: 1.0 + (operation.kernel == "dense"),
        lambda n: [*[2.0] * (n - 1), 1.0],
    )
    fast = zs.accelerate(pruned(nn.Linear(64, 64), "2:4").to(place), torch.randn(1, 64).to(place))
    assert type(fast.weight) is nn.Parameter
    assert "the whole model is faster dense" in zs.explain(fast).layers[0].reason


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_half_zeros_shrink_the_file_and_the_memory(place, tmp_path, pattern):
    model, x = pruned(nn.Linear(512, 512), pattern).to(place), torch.randn(4, 512).to(place)
    fast = zs.accelerate(model, x, goal="memory")
    assert_close(fast, model, x)
    zs.save(fast, tmp_path / "model")
    report = zs.explain(fast)
    assert max(report.bytes, (tmp_path / "model").stat().st_size) < 0.62 * report.dense_bytes
    assert report.layers[0].speedup is not None


@pytest.mark.parametrize(("pattern", "sparsity"), PATTERNS)
def test_transposed_and_sliced_activations(place, pattern, sparsity):
    model, x = pruned(nn.Linear(64, 96), pattern, sparsity).to(place), torch.randn(130, 130).to(place)
    fast = zs.accelerate(model, x[:8, :64].contiguous(), goal="memory")
    for view in (x.T[:9, :64], x[1::3, 1:65], x[:, :128:2], x[0, :64].expand(2, 5, 64)):
        assert_close(fast, model, view)


@pytest.mark.parametrize(("pattern", "sparsity"), PATTERNS)
def test_negative_zeros_distinct_biases_and_200_features(place, pattern, sparsity):
    model, x = pruned(nn.Linear(200, 64), pattern, sparsity).to(place), torch.randn(5, 200).to(place)
    assert model.weight[model.weight == 0].signbit().any()
    fast = zs.accelerate(model, x, goal="memory")
    assert zs.explain(fast).layers[0].pattern == pattern
    assert_close(fast, model, x)


def test_a_weight_that_is_2_4_already_loses_nothing_more(place):
    weight = torch.randn(16, 8, 3, 3).to(place)
    kept = zs.mask(weight, "2:4")
    assert (kept.unflatten(1, (2, 4)).sum(2) == 2).all()
    assert torch.equal(zs.mask(weight * kept, "2:4"), kept)
    assert torch.equal(zs.pack(weight * kept, "2:4").to_dense(), weight * kept)


def test_each_layer_of_a_mix_has_its_reason(place):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    model[3].weight = model[2].weight
    fast = zs.accelerate(
        pruned(model, "2:4", skip=["0"]).to(place), torch.randn(8, 64).to(place), goal="memory"
    )
    reasons = [layer.reason for layer in zs.explain(fast).layers]
    assert (reasons[0], reasons[2]) == ("not pruned", "left as it is: tied to 3.weight")
    assert reasons[1].startswith(("packed to save memory", "unpacked on each call"))


@pytest.mark.parametrize(("pattern", "kernel"), [("2:4", "two_four"), ("vector:32", "vector")])
def test_a_gpu_that_is_too_old_runs_dense_and_says_why(monkeypatch, place, pattern, kernel):
    monkeypatch.setattr(
        "zeroskip._kernels.problem.gpu_of", lambda _: Gpu("GTX 1080", (6, 1), 20, 49152, 2**21)
    )
    monkeypatch.setattr(FAMILIES["cpu"], "refusal", lambda *_: "the layer is on a GPU")
    model, x = pruned(nn.Linear(64, 64), pattern).to(place.device).half(), torch.randn(8, 64).to(place).half()
    with pytest.raises(zs.ZeroskipError, match=r"Ampere or newer GPU .* GTX 1080"):
        zs.linear(x, zs.pack(model.weight), kernel=kernel)
    fast = zs.accelerate(model, x)
    torch.testing.assert_close(fast(x), call(model, x))
    assert "no sparse kernel runs it here" in layers_of(fast)[""].reason


@pytest.mark.gpu
def test_sixteen_tokens_of_a_large_unstructured_layer():
    """Small enough for compute-sanitizer."""
    model = pruned(nn.Linear(4096, 4096, device="cuda"), "unstructured", 0.8).half()
    x = torch.randn(16, 4096).to(model.weight)
    for goal in ("speed", "memory"):
        assert_close(zs.accelerate(model, x, goal=goal), model, x)


@pytest.mark.gpu
def test_a_layer_that_is_unpacked_for_a_prompt_is_not_for_one_token(monkeypatch):
    dictate_times(monkeypatch, lambda operation, *_: 1.0 if operation.kernel == "dense" else 4.0)
    model = pruned(nn.Linear(256, 256), "unstructured").cuda().half()
    x = torch.randn(64, 256).to(model.weight)
    fast = zs.accelerate(model, x, goal="memory")
    assert "unpacked on each call" in zs.explain(fast).layers[0].reason
    assert choice_for(fast.weight.description, x.device, x.dtype, x[0].numel()).kernel != "dense"
    assert_close(fast, model, x[:1])


class MasksWithVmap(nn.Sequential):
    """As the language models of transformers 4 do."""

    def forward(self, x):
        places = torch.arange(len(x), device=x.device)
        mask = torch.vmap(lambda place: place >= places)(places)
        return self[2](mask.to(x.dtype) @ self[1](self[0](x)).relu())


def test_a_model_may_use_vmap_between_its_layers():
    model, x = MasksWithVmap(*(nn.Linear(32, 32) for _ in range(3))).eval(), torch.randn(64, 32)
    assert zs.prune(model, "2:4", calibration=x).layers[1].error < 0.7
    assert_close(zs.accelerate(model, x, goal="memory", compile=False), model, x)
