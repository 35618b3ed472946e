import copy
import json

import pytest
import torch
from model_cases import TinyResNet, dictate_times, images, tiny_resnet

import zeroskip as zs


@pytest.fixture
def ideal_kernels(monkeypatch):
    """A layer takes 10 us times the share of its weights that it stores, and all else takes 30."""
    dictate_times(
        monkeypatch,
        lambda _, __, weight, *rest: 10.0 * min(1, weight.parts["values"].numel() / weight.shape.numel()),
        lambda _: [100.0, 120.0],
    )


@pytest.mark.usefixtures("ideal_kernels")
def test_estimates_follow_from_the_layers_times():
    model = TinyResNet()
    before = copy.deepcopy(model.state_dict())
    report = zs.inspect(model, images(), patterns=["2:4", ("shuffled:16", 0.75)])
    assert (report.microseconds, report.other_microseconds) == (100, 30)
    assert [(each.label, each.faster_layers) for each in report.estimates] == [
        ("2:4", 5),
        ("shuffled:16 75%", 5),
    ]
    assert [each.speedup for each in report.estimates] == pytest.approx([100 / 75, 100 / 62.5])
    stem, conv = report.layers[:2]
    assert (stem.note, stem.speedups["2:4"], stem.multiplies) == ("first layer", 1, 2 * 12 * 12 * 16 * 27)
    assert (conv.share, conv.speedups["shuffled:16 75%"]) == (0.1, 4)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_pruned_model_with_the_real_timer():
    report = zs.inspect(tiny_resnet(), images(), patterns=())
    assert [estimate.label for estimate in report.estimates] == ["as it is"]
    assert report.estimates[0].bytes < 0.7 * report.bytes
    assert 0 < sum(layer.share for layer in report.layers) < 1.001
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["pattern"] == "vector:16"
    assert "as it is" in str(report)


def test_without_an_example_it_tells_the_structure():
    report = zs.inspect(tiny_resnet())
    assert [(layer.pattern, layer.sparsity) for layer in report.layers[:2]] == [
        ("dense", 0),
        ("vector:16", 0.5),
    ]
    assert "Nothing was timed" in str(report)


@pytest.mark.parametrize("patterns", [["shuffled:64"], [("2:4", 0.5, 1)], "sparse", 3])
def test_bad_patterns(patterns):
    with pytest.raises(zs.ZeroskipError, match="pattern"):
        zs.inspect(TinyResNet(), images(), patterns=patterns)


@pytest.mark.usefixtures("ideal_kernels")
@pytest.mark.parametrize(
    "options", [{}, {"forward": lambda model, batch: model(batch[0]), "dtype": torch.bfloat16}]
)
def test_auto_prunes_until_the_measured_times_meet_the_request(options):
    model, batches = TinyResNet().eval(), [(images(8), None) for _ in range(2)]
    with pytest.raises(zs.ZeroskipError, match="cannot be met"):
        zs.prune(model, "auto", speedup=2.5, calibration=batches, **options)
    report = zs.prune(model, "auto", speedup=1.2, calibration=batches, **options)
    assert 100 / (100 - 10 * sum(layer.sparsity for layer in report.layers)) == pytest.approx(1.2, abs=0.03)
    assert model.fc.weight.dtype == torch.float32
