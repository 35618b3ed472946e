import pytest
import timm
import torch
import torchvision
from command_line import CNN, report, small_mlp

import zeroskip as zs
from zeroskip._bench import models
from zeroskip._bench.cases import ModelCase
from zeroskip._bench.models import measure_model, prepare_model, time_model
from zeroskip._bench.networks import Network
from zeroskip._bench.random_weights import make_sane
from zeroskip._bench.whole import graphed


@pytest.fixture
def _without_compiler(monkeypatch):
    monkeypatch.setattr(models, "compiled", lambda model, example: model)


def test_a_random_network_uses_every_layer_at_a_sane_size():
    model, x = timm.create_model("resnet10t").eval(), torch.randn(2, 3, 32, 32)
    zs.prune(model, "vector:16", 0.9)
    make_sane(model, lambda batch: torch.randn(batch, 3, 32, 32))
    with torch.no_grad():
        before = model.forward_features(x)
        model.layer1[0].conv1.weight.neg_()
        assert 0.1 < before.std() < 10
        assert not torch.allclose(model.forward_features(x), before, atol=0.01)


def test_a_head_that_starts_at_zero_does_not_hide_the_model():
    model = torchvision.models.VisionTransformer(32, 8, 1, 2, 32, 64).eval()
    make_sane(model, lambda batch: torch.randn(batch, 3, 32, 32))
    assert model(torch.randn(4, 3, 32, 32)).std(dim=0).mean() > 0.01


def test_residual_branches_are_damped():
    model = torchvision.models.resnet18()
    make_sane(model, lambda batch: torch.randn(batch, 3, 32, 32))
    damped = {
        name for name, value in model.named_parameters() if name.endswith("weight") and (value == 0.2).all()
    }
    assert damped == {f"layer{block}.bn2.weight" for block in ("1.0", "1.1", "2.1", "3.1", "4.1")}


@pytest.mark.usefixtures("_without_compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cnn(device):
    found = report("bench model", CNN, "--batch 8 --pattern shuffled:32 --device", device)
    assert sum(found["kernels"].values()) == 4
    assert found["speedup"] == found["dense_microseconds"] / found["microseconds"]
    assert found["call_speedup"] == found["dense_call_microseconds"] / found["call_microseconds"]
    assert found["error"] < 0.05


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_sides_are_compiled_before_any_timing(device):
    network = Network("mlp", small_mlp, lambda batch: torch.randn(batch, 12))
    prepared = prepare_model(ModelCase(network, "2:4", dtype=torch.float32, compile_sparse=True), device)
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad():
        result = time_model(prepared)
    assert result.sparse_runs.keys() == {"accelerated", "accelerated, torch.compile"}
    assert result.microseconds == min(result.sparse_runs.values())


@pytest.mark.usefixtures("_without_compiler")
def test_a_quantized_model_is_checked_against_its_rounded_arithmetic():
    found = report("bench model", CNN, "--batch 2 --pattern dense --precision int8 --device cpu")
    assert found["case"].endswith("unpruned, int8, float32")
    assert found["error"] <= found["quantization_error"] < 0.2


@pytest.mark.gpu
def test_the_graphed_rival_reads_its_input_and_returns_a_tensor_of_its_own():
    x = torch.ones(8, device="cuda")
    replay = graphed(torch.neg, x, x.device)
    (first,) = replay()
    x.fill_(2)
    assert (replay()[0].tolist(), first.tolist()) == ([-2] * 8, [-1] * 8)


@pytest.mark.usefixtures("_without_compiler")
def test_a_wrong_model_gets_no_figure(monkeypatch):
    monkeypatch.setattr(zs, "accelerate", lambda *_, **__: small_mlp())
    case = ModelCase(
        Network("mlp", small_mlp, lambda batch: torch.randn(batch, 12)), "2:4", dtype=torch.float32
    )
    with pytest.raises(zs.ZeroskipError, match="wrong result"):
        measure_model(case, "cpu")
