"""Saving and loading quantized models."""

import copy
import random

import pytest
import torch
from model_cases import GatedMlp, TinyResNet, call, images, pruned, tiny_resnet
from model_files import contents, places_in, rewrite
from torch import nn
from transformers.pytorch_utils import Conv1D

import zeroskip as zs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def resnet():
    """In int8, with fixed ranges and rounded shortcuts."""
    torch.manual_seed(0)
    model = tiny_resnet()
    assert zs.quantize(model, "int8", calibration=[images(8)]).shortcuts
    return model


@pytest.fixture(scope="module")
def fast(resnet):
    return zs.accelerate(resnet, images(), goal="memory", compile=False)


class Kinds(nn.Module):
    """The head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(24, 16), nn.Linear(16, 24, bias=False)
        self.conv, self.transposed = nn.Conv1d(16, 32, 3, groups=2), Conv1D(16, 32)
        self.attention, self.shared = nn.MultiheadAttention(16, 2), nn.Linear(16, 16)
        self.again, self.head.weight = self.shared, self.embedding.weight

    def forward(self, ids):
        x = self.transposed(self.conv(self.embedding(ids).mT).mT.contiguous())
        return self.head(self.again(self.shared(self.attention(x, x, x)[0])))


def precisions(fast):
    return {name: getattr(each, "precision", None) for name, each in fast.named_parameters()}


@pytest.mark.parametrize(
    ("precision", "pattern", "dtype"),
    [
        ("int8", ("2:4", None), torch.float32),
        ("int8", None, torch.float16),
        ("fp8", ("shuffled:16", 0.5), torch.bfloat16),
        ("fp8", ("16:2:8", None), torch.float32),
        ("int8-weights", ("unstructured", 0.5), torch.float32),
    ],
)
def test_a_quantized_model_comes_back_plain_from_a_smaller_file(path, precision, pattern, dtype):
    model, x = GatedMlp(128), torch.randn(5, 128).to(dtype)
    zs.save(model := (pruned(model, *pattern) if pattern else model).to(dtype), path)
    size = path.stat().st_size
    zs.quantize(model, precision, include=["*"])
    zs.save(model, path)
    loaded = zs.load(path, lambda: GatedMlp(128))
    assert torch.equal(loaded(x), model(x))
    assert all(type(each) is nn.Parameter and each.requires_grad for each in loaded.parameters())
    torch.testing.assert_close(zs.read_checkpoint(path), dict(model.state_dict()), rtol=0, atol=0)
    assert path.stat().st_size < 0.65 * size


@pytest.mark.parametrize("target", ["factory", "meta", "quantized", "cast"])
def test_fixed_ranges_and_shortcuts_come_back(path, resnet, target):
    zs.save(resnet, path)
    given = (
        TinyResNet
        if target in ("factory", "cast")
        else TinyResNet().to("meta" if target == "meta" else "cpu")
    )
    if target == "quantized":
        zs.quantize(given, "fp8", include=["*"])
    loaded, x = zs.load(path, given, dtype=torch.float64 if target == "cast" else None).eval(), images()
    if target == "cast":
        assert {each.dtype for each in loaded.parameters()} == {torch.float64}
        loaded.float()
    assert torch.equal(loaded(x), resnet(x))


def test_an_accelerated_model_comes_back_in_its_precision(path, resnet, fast):
    zs.save(fast, path)
    loaded, x = zs.load(path, TinyResNet), images()
    assert precisions(loaded) == precisions(fast)
    assert "int8" in precisions(loaded).values()
    assert not zs.explain(loaded).notes
    torch.testing.assert_close(loaded(x), fast(x), rtol=0, atol=0.01)
    assert torch.equal(zs.to_dense(loaded)(x), resnet(x))


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.filterwarnings("ignore:Without calibration")
@pytest.mark.usefixtures("untraced")
def test_tied_transposed_grouped_and_shared_layers(path, accelerated):
    model, ids = pruned(Kinds(), "2:4", None), torch.randint(24, (2, 7))
    assert zs.quantize(model, "int8", include=["*"]).share == 1
    model.head.weight = model.embedding.weight  # Quantizing ended the tie.
    zs.save(zs.accelerate(model, ids, goal="memory", compile=False) if accelerated else model, path)
    loaded = zs.load(path, Kinds).eval()
    assert loaded.head.weight is loaded.embedding.weight
    assert (precisions(loaded)["transposed.weight"] == "int8") == accelerated
    assert torch.equal(call(zs.to_dense(loaded) if accelerated else loaded, ids), call(model, ids))


@pytest.mark.usefixtures("untraced")
def test_weights_that_round_to_zero_do_not_hide_a_shuffled_pattern(path):
    def build():
        return nn.Sequential(nn.Linear(128, 64))

    model = build()
    model[0].weight.data = torch.randn(64, 128) ** 5
    zs.quantize(model := pruned(model, "shuffled:4", 0.5), "int8")
    assert ((model[0].weight != 0) & (model[0].weight.abs() < 1e-7)).any()
    fast = zs.accelerate(model, torch.randn(2, 128), goal="memory")
    zs.save(model, path)
    for each in (zs.load(path, build), zs.to_dense(fast)):
        assert torch.equal(each[0].weight, model[0].weight)
        assert zs.inspect(each).layers[0].pattern == "shuffled:4"


def test_weights_that_training_moved_off_the_grid(path):
    model, x = GatedMlp(), torch.randn(3, 32)
    zs.quantize(model, "int8")
    with torch.no_grad():
        model.up.weight.mul_(1.5).add_(0.001)
    zs.save(model, path)
    assert torch.equal(zs.load(path, GatedMlp)(x), model(x))


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_float_file_leaves_no_rounding_behind(path, resnet, fast, accelerated):
    target, model, x = copy.deepcopy(fast if accelerated else resnet), tiny_resnet(), images()
    zs.save(model, path)
    assert torch.equal(zs.load(path, target).eval()(x), model(x))
    assert dict(target.named_buffers()).keys() == dict(model.named_buffers()).keys()


WEIGHT = "blocks.0.conv1.weight"


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda x: -x, "not a vector of positive"),
        ("scales", lambda x: x[1:], "15 outputs and 16 inputs in the file, and the layer has 16 and 16"),
        ("input_scales", lambda x: x.repeat(2), "16 outputs and 32 inputs in the file"),
        ("input_scales", lambda x: x.half(), "finite float32"),
        ("values", lambda x: x.float(), "the precision is int8"),
        ("values", lambda x: torch.full_like(x, -128), "-128"),
    ],
)
def test_damaged_scales_and_values_are_refused(path, resnet, part, change, message):
    zs.save(resnet, path)
    tensors, manifest = contents(path)
    rewrite(path, tensors | {f"{WEIGHT}:{part}": change(tensors[f"{WEIGHT}:{part}"])}, manifest, "2")
    model, x = tiny_resnet(), images()
    before = model(x)
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.load(path, model)
    assert torch.equal(model(x), before)


def test_any_scheme_or_shortcut_is_an_error_or_a_working_model(path, resnet):
    zs.save(resnet, path)
    (tensors, manifest), rng, x, refused = contents(path), random.Random(0), images(), 0
    for table, key in list(places_in([manifest["tensors"][WEIGHT], manifest["shortcuts"][:1]])):
        original = table[key]
        for table[key] in rng.sample([None, -1, "x", [], {}, "int4", "int8-weights", "float16"], 2):
            rewrite(path, tensors, manifest, "2")
            try:
                assert zs.load(path, TinyResNet, dtype=torch.float32).eval()(x).isfinite().all()
            except zs.ZeroskipError:
                refused += 1
        table[key] = original
    assert refused > 30
