import copy
import json
import threading

import pytest
import torch
from pruning_models import cnn, has_state, images, is_two_of_four, mlp, state, zero_share
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as torch_prune

import zeroskip as zs


def reasons(report):
    return {layer.name: layer.reason for layer in report.layers if layer.pattern == "dense"}


@pytest.mark.parametrize("pattern", ["unstructured", "vector:4", "shuffled:8", "block:4", "2:4", "8:2:4"])
def test_without_data_the_weights_are_only_masked(pattern):
    dense = cnn()
    model = copy.deepcopy(dense)
    parameter = model[2].conv2.weight
    report = zs.prune(model, pattern, 0.5)
    assert model[2].conv2.weight is parameter
    assert torch.equal(parameter, dense[2].conv2.weight * zs.mask(dense[2].conv2.weight, pattern, 0.5))
    assert reasons(report) == {"0": "first layer", "6": "last layer"}
    assert torch.equal(model[0].weight, dense[0].weight)
    assert "Accuracy was not measured" in str(report)


def test_the_report_prints_and_becomes_json():
    report = zs.prune(cnn(), "shuffled:8", 0.75, calibration=images(32))
    data = json.loads(json.dumps(report.to_dict()))
    assert [(x["name"], x["pattern"], x["sparsity"]) for x in data["layers"]][1] == (
        "2.conv1",
        "shuffled:8",
        0.75,
    )
    assert data["comparison"]["predictions"] == 4
    assert data["layers"][0]["error"] == 0 < data["layers"][1]["error"]
    assert "2.conv1" in str(report)
    assert "kept out of the fit" in str(report)


def test_tied_depthwise_and_computed_weights_stay_dense():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(8, 8),
            "inner": nn.Linear(8, 8),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "normed": parametrizations.spectral_norm(nn.Linear(8, 8)),
            "head": nn.Linear(8, 8),
        }
    )
    model["head"].weight = model["embedding"].weight
    report = zs.prune(model, "2:4")
    assert reasons(report) == {
        "depthwise": "depthwise",
        "normed": "its weight is computed on every call",
        "head": "tied to embedding.weight",
    }
    assert list(report.skipped) == ["embedding.weight"]
    assert is_two_of_four(model["inner"].weight)


def test_names_choose_layers():
    model = cnn()
    report = zs.prune(
        model, "unstructured", {"3.conv1": 0.25, "3": 0.5, "*.conv2": 0.75, "6": 0.5}, exclude="2"
    )
    assert [layer.sparsity for layer in report.layers] == [0, 0, 0, 0.25, 0.75, 0.5]
    assert zs.prune(cnn(), "2:4", include=["6"]).layers[-1].sparsity == 0.5


def test_a_lone_layer_is_pruned_and_two_layers_warn():
    layer = nn.Linear(8, 8)
    zs.prune(layer, "2:4", calibration=torch.randn(32, 8))
    assert zero_share(layer.weight) == 0.5
    with pytest.warns(UserWarning, match="include"):
        zs.prune(mlp(8, 8, 8), "2:4")


@pytest.mark.parametrize("calibration", [None, torch.ones(16, 12).cumsum(0).sin()])
def test_live_masks_become_plain_weights_and_their_zeros_stay(calibration):
    model = mlp()
    torch_prune.l1_unstructured(model[2], "weight", 0.75)
    zeros = model[2].weight_mask == 0
    zs.prune(model, "unstructured", 0.5, calibration=calibration)
    assert not torch_prune.is_pruned(model)
    assert not model[2].weight[zeros].any()


def test_modes_gradients_and_threads_are_as_before():
    model = cnn().train()
    model[2].eval()
    threads = threading.active_count()
    with torch.inference_mode():
        zs.prune(model, "2:4", calibration=images(16))
    assert (model.training, model[2].training, model[3].bn1.training) == (True, False, True)
    assert threading.active_count() == threads
    assert all(parameter.grad is None for parameter in model.parameters())
    model(images(2)).sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pattern": "diagonal", "sparsity": 0.5}, "unknown pattern"),
        ({"pattern": "unstructured", "sparsity": 75}, "write 0.75"),
        ({"pattern": "unstructured", "sparsity": {"2.conv1": 75}}, "2.conv1.*write 0.75"),
        ({"pattern": "unstructured", "sparsity": {"nowhere": 0.5}}, "matches nothing"),
        ({"exclude": ["2.conv"]}, "Did you mean '2.conv"),
        ({"method": "magic"}, "unknown method"),
        ({"method": "activation"}, "needs data"),
        ({"speedup": 1.5}, "goes with the pattern 'auto'"),
        ({"pattern": "auto", "speedup": 1.5}, "Pass `calibration`"),
        ({"candidates": ["2:4"]}, "`candidates` goes with"),
        ({"pattern": "auto", "speedup": 1.5, "candidates": "2:4"}, "Pass a list"),
        ({"pattern": "auto", "speedup": 1.5, "candidates": ["dense"]}, "only sparse patterns"),
        ({"pattern": "auto", "calibration": []}, "needs a `speedup`"),
        ({"budget": True, "sparsity": 0.6, "calibration": []}, "cannot meet a budget above 0.5"),
        ({"device": "nowhere"}, "cannot use device='nowhere'"),
        ({"calibration": []}, "is empty"),
        ({"calibration": [torch.ones(0, 3, 8, 8)]}, "is empty"),
        ({"calibration": "photos/"}, "iterable of batches"),
        ({"calibration": [torch.ones(2, 3, 8, 8), torch.full((2, 3, 8, 8), torch.nan)]}, "batch 1 holds NaN"),
        ({"calibration": [torch.ones(2, 3, 8, 8), torch.ones(8, 4, 8, 8)]}, "fails on a batch"),
        (
            {"calibration": [torch.arange(768.0).view(4, 3, 8, 8) * 1e30]},
            "NaN or infinity at layer '2.conv1'",
        ),
        ({"calibration": [1], "forward": lambda model, batch: torch.ones(1)}, "reaches none"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(arguments, message):
    model = cnn()
    before = state(model)
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.prune(model, **{"pattern": "2:4", **arguments})
    assert has_state(model, before)


def test_an_interruption_halfway_changes_nothing():
    model = cnn()
    torch_prune.l1_unstructured(model[2].conv1, "weight", 0.1)
    before, threads, calls = state(model), threading.active_count(), []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    model[3].conv2.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        zs.prune(model, "2:4", calibration=images(16))
    assert has_state(model, before)
    assert threading.active_count() == threads


def test_a_weight_that_is_not_finite_is_named():
    model = mlp()
    model[4].weight.data[0, 0] = torch.inf
    with pytest.raises(zs.ZeroskipError, match="layer '4' holds NaN or infinity"):
        zs.prune(model, "2:4")
    assert zero_share(model[2].weight) == 0
