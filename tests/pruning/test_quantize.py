"""`quantize`: what it chooses, what it leaves alone, and what calibration gains."""

import copy
import json
from unittest.mock import patch

import pytest
import torch
from pruning_models import Bottleneck, cnn, has_state, images, mlp, state
from torch import nn

import zeroskip as zs
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import is_quantized, quantization_of
from zeroskip._model.shortcuts import attach_shortcuts, detach_shortcuts, shortcuts_of

PRECISIONS = ["int8", "fp8", "int8-weights"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def quantizations(model):
    return {layer.name: quantization_of(layer) for layer in find_layers(model)}


def reasons(report):
    return {layer.name: layer.reason for layer in report.layers if layer.precision == "float"}


@torch.no_grad()
def error(model, reference, x):
    wanted = reference(x).float()
    return float((model(x) - wanted).norm() / wanted.norm())


def rounded_copy(model, precision, calibration=None, **options):
    zs.quantize(model := copy.deepcopy(model), precision, calibration=calibration, **options)
    return model


class Downsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 32, 1)
        self.downsample = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu()) + self.downsample(x.contiguous())).relu()


def resnet():
    return nn.Sequential(nn.Conv2d(3, 16, 3), Bottleneck(16), Downsampling(), nn.Conv2d(32, 4, 1)).eval()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_same_parameters_hold_rounded_values_and_their_zeros(precision, calibrated):
    model, x = mlp(), torch.randn(64, 12)
    zs.prune(model, "2:4")
    before, parameters, classes = state(model), list(model.parameters()), list(map(type, model.modules()))
    report = zs.quantize(model, precision, calibration=[x] if calibrated else None)
    assert all(
        a is b and type(a) is nn.Parameter for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert (model.state_dict().keys(), list(map(type, model.modules()))) == (before.keys(), classes)
    for layer in find_layers(model)[:-1]:
        own, weight = quantization_of(layer), layer.weight
        assert torch.equal(weight, own.values_of(weight).float() * own.steps(weight.shape))
        assert not weight[before[f"{layer.name}.weight"] == 0].any()
    assert reasons(report) == {"6": "last layer"}
    assert torch.equal(model[6].weight, before["6.weight"])
    assert (report.comparison is not None) == calibrated
    assert "Quantized 3 of 4 layers" in repr(report)
    assert json.loads(json.dumps(report.to_dict()))["precision"] == precision


def test_a_vector_pattern_is_found_again_although_weights_round_to_zero():
    model = nn.Linear(64, 32)
    model.weight.data = torch.randn(32, 64) ** 5
    zs.prune(model, "shuffled:4", 0.5)
    kept = model.weight != 0
    zs.quantize(model, "int8")
    assert torch.equal(model.half().weight != 0, kept)
    assert (quantizations(model)[""].values_of(model.weight)[kept] == 0).float().mean() > 0.2


def test_what_gains_nothing_stays_in_floating_point():
    layers = {
        "stem": nn.Conv2d(3, 32, 3),
        "depthwise": nn.Conv2d(32, 32, 3, groups=32),
        "narrow": nn.Conv2d(32, 32, 3, groups=4),
        "wide": nn.Conv2d(32, 32, 3, groups=2),
        "up": nn.ConvTranspose2d(32, 32, 2),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        "table": nn.Embedding(8, 8),
        "tied": nn.Linear(8, 8),
        "head": nn.Linear(8, 8),
    }
    model = nn.ModuleDict(layers)
    model.tied.weight = model.table.weight
    assert reasons(zs.quantize(copy.deepcopy(model), "int8")) == {
        "stem": "a stem",
        "depthwise": "depthwise",
        "narrow": "its groups are narrow",
        "up": "no eight-bit kernel runs this kind of layer",
        "normed": "its weight is computed on every call",
        "tied": "tied to table.weight",
        "head": "last layer",
    }
    table = model.table.weight.clone()
    assert set(reasons(zs.quantize(model, "int8", include="*", exclude="wide"))) == {"wide", "up", "normed"}
    assert torch.equal(model.table.weight, table)


@pytest.mark.parametrize("model", [nn.Linear(4, 4), nn.Conv2d(3, 4, 1), mlp(4, 4, 4)])
def test_a_small_model_is_rounded_too(model):
    assert zs.quantize(model, "int8").layers[0].precision == "int8"


def test_rounding_nothing_warns():
    with pytest.warns(UserWarning, match="No layer was quantized") as caught:
        zs.quantize(mlp(), "int8", exclude="*")
    assert caught[0].filename == __file__


def test_int8_without_calibration_warns_for_a_large_model():
    with pytest.warns(UserWarning, match="Pass `calibration`"):
        zs.quantize(nn.Linear(1024, 1024), "int8")


def test_bad_input_is_named_and_changes_nothing():
    model, x = mlp(), torch.randn(16, 12)
    before = state(model)
    for arguments, message in [
        ({"precision": "int4"}, "unknown precision"),
        ({"exclude": "nowhere"}, "matches nothing"),
        ({"calibration": []}, "is empty"),
        ({"calibration": [x / 0]}, "NaN or infinity"),
        ({"calibration": [x[:, :5]]}, "fails on a batch"),
        ({"calibration": [x], "forward": lambda _, batch: batch}, "reaches none"),
        ({"model": nn.ReLU()}, "no layer to quantize"),
    ]:
        with pytest.raises(zs.ZeroskipError, match=message):
            zs.quantize(**{"model": model, "precision": "int8"} | arguments)
    with (
        patch("zeroskip._pruning.quantizer._judge", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        zs.quantize(model, "int8", calibration=[x])
    assert has_state(model, before)
    assert not is_quantized(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_second_call_rounds_anew_and_pruning_must_come_first():
    model = rounded_copy(resnet(), "int8", [images(8)])
    zs.quantize(model, "fp8", calibration=[images(4)], exclude=iter(["1"]))
    precisions = [own and own.precision for own in quantizations(model).values()]
    assert precisions == [None, "int8", "int8", "fp8", "fp8", "fp8", None]
    assert [each.path for each in shortcuts_of(model)] == ["1"]
    with pytest.raises(zs.ZeroskipError, match="Prune first"):
        zs.prune(model, "2:4")


@pytest.mark.parametrize("pattern", [None, "2:4"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_calibration_beats_rounding_to_nearest_on_new_data(precision, pattern):
    model, mixing = nn.Linear(64, 32), torch.randn(8, 64)
    fit, new = (torch.randn(1024, 8) @ mixing + 0.1 * torch.randn(1024, 64) for _ in range(2))
    fit, new = (x * torch.logspace(-2, 0, 8).repeat(128)[:, None] for x in (fit, new))
    if pattern:
        zs.prune(model, pattern)
    errors = [error(rounded_copy(model, precision, data), model, new) for data in ([fit], None)]
    # Only the weight's share of the error can be compensated.
    assert errors[0] < (0.6 if precision == "int8-weights" else 0.95) * errors[1]


def test_outlier_channels_are_evened_out():
    model, sizes = nn.Linear(64, 32), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 200)
    model.weight.data /= sizes
    fit, new = torch.randn(2, 512, 64) * sizes
    errors = [error(rounded_copy(model, "int8", data), model, new) for data in ([fit], None)]
    assert errors[0] < min(0.02, errors[1] / 10)


def test_a_linear_is_static_unless_its_tokens_differ_in_size_or_come_from_prompts():
    model, x = nn.Linear(64, 32), torch.randn(512, 64)
    assert quantizations(rounded_copy(model, "int8", [x]))[""].is_static
    assert not quantizations(rounded_copy(model, "int8", [x * (2 * torch.randn(512, 1)).exp()]))[""].is_static
    assert not quantizations(rounded_copy(model, "int8"))[""].is_static
    model.generate = None
    assert not quantizations(rounded_copy(model, "int8", [x]))[""].is_static


def test_padding_sets_no_range():
    class Model(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    x, mask = torch.randn(16, 8, 32), torch.arange(8).expand(16, 8) < 6
    batches = [[{"x": torch.where(mask[..., None], x, size), "attention_mask": mask}] for size in (0, 1e3)]
    model = Model(32, 8)
    first, second = (quantizations(rounded_copy(model, "int8", each))[""] for each in batches)
    assert torch.equal(first.input_scales, second.input_scales)


@pytest.mark.parametrize("device", DEVICES)
def test_readers_of_a_map_share_its_rounding_and_shortcuts_are_rounded(device):
    reference, x = resnet().to(device), images(32).to(device)
    model = rounded_copy(reference, "int8", [x])
    own, (stream, branch) = quantizations(model), shortcuts_of(model)
    assert all(each.is_static for each in own.values() if each)
    assert torch.equal(own["2.conv1"].input_scales, own["2.downsample.0"].input_scales)
    assert (stream[:3], branch[:3]) == (("1", "input", "int8"), ("2.downsample", "output", "int8"))
    assert torch.equal(stream.scales, own["1.conv1"].input_scales.cpu())
    steps = model[2].downsample(model[:2](x)).cpu() / branch.scales[:, None, None]
    torch.testing.assert_close(steps, steps.round())
    assert error(model, reference, images(8).to(device)) < 0.03
    wanted = model(x)
    detach_shortcuts(model)
    assert not torch.equal(model(x), wanted)
    with pytest.raises(zs.ZeroskipError, match="no module 'nowhere'"):
        attach_shortcuts(model, [stream._replace(path="nowhere")])
    attach_shortcuts(model, [stream, branch])
    assert torch.equal(model(x), wanted)
    assert not shortcuts_of(rounded_copy(reference, "fp8", [x[:4]]))


def test_no_shortcut_is_rounded_for_a_conv_that_stays_in_floating_point():
    zs.quantize(model := resnet(), "int8", calibration=[images(8)], exclude=["1.conv2", "2.conv2"])
    assert quantizations(model)["1.conv1"].is_static
    assert not shortcuts_of(model)


def test_unusual_layers_are_calibrated():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.grouped, self.twice = nn.Conv1d(8, 32, 3, groups=2), nn.Conv1d(32, 32, 1)
            self.attention, self.idle = nn.MultiheadAttention(32, 2), nn.Linear(4, 4)
            self.dead = nn.Linear(32, 32)

        def forward(self, x):
            x = self.twice(100 * self.twice(self.grouped(x))).permute(2, 0, 1)
            return self.attention(x[:2] / 100, x / 100, x / 50)[0] + self.dead(0 * x[:2])

    reference = Model()
    report = zs.quantize(model := copy.deepcopy(reference), "int8", calibration=[torch.randn(64, 8, 9)])
    inputs = {layer.name: layer.input for layer in report.layers}
    assert [inputs[name] for name in ("twice", "attention.in_proj_weight", "idle")] == ["dynamic"] * 3
    assert inputs["grouped"] == "static"
    assert error(model, reference, torch.randn(8, 8, 9)) < 0.03


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision_is_calibrated(dtype, device):
    reference, x = cnn().to(device, dtype), images(16).to(device, dtype)
    model = copy.deepcopy(reference)
    with torch.inference_mode():
        zs.quantize(model, "int8", calibration=[x])
    assert model(x).dtype == dtype
    assert error(model, reference, x) < 0.03
