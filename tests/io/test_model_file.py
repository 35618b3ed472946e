import copy
import functools
import hashlib
import json
import os
import random
import types

import pytest
import torch
from model_cases import (
    GatedMlp,
    TinyResNet,
    assert_same,
    images,
    layers_of,
    pruned,
    tiny_resnet,
    tuned_for,
)
from model_files import contents, manifest_of, places_in, rewrite
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import zeroskip as zs
from zeroskip._io import container
from zeroskip._io.request import Request


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_equal_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pattern", "sparsity"),
    [
        ("unstructured", 0.5),
        ("shuffled:16", 0.75),
        ("vector:4", 0.5),
        ("block:16", 0.5),
        ("2:4", None),
        ("16:2:8", None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pruned_model_comes_back_plain_from_a_smaller_file(path, pattern, sparsity, dtype):
    model = pruned(GatedMlp(128), pattern, sparsity).to(dtype)
    zs.save(model, path)
    loaded = zs.load(str(path), lambda: GatedMlp(128))
    assert_equal_state(loaded, model)
    assert type(loaded.up) is nn.Linear
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert path.stat().st_size < 0.8 * sum(parameter.nbytes for parameter in model.parameters())


@functools.cache
def accelerated_resnet(goal):
    model = tiny_resnet()
    return model, zs.accelerate(
        model, images(), goal=goal, tune_for=[1, images(4)] if goal == "speed" else [1]
    )


@pytest.mark.parametrize(
    ("goal", "target"),
    [("speed", "factory"), ("memory", "instance"), ("memory", "meta"), ("memory", "accelerated")],
)
def test_an_accelerated_model_comes_back_accelerated(path, goal, target):
    model, saved = accelerated_resnet(goal)
    zs.save(saved, path)
    assert "blocks.0.conv1.weight:values" in load_file(path)
    given = {
        "factory": lambda: TinyResNet,
        "instance": TinyResNet,
        "meta": lambda: TinyResNet().to("meta"),
        "accelerated": lambda: tuned_for(tiny_resnet(), None),
    }[target]()
    fast = zs.load(path, given, dtype=torch.bfloat16)
    assert target == "factory" or fast is given
    assert (zs.explain(fast).goal, zs.explain(fast).notes) == (goal, [])
    assert goal == "speed" or layers_of(fast)["blocks.1.conv2"].fused == ("batch_norm", "residual", "relu")
    assert_same(fast, model, images().bfloat16(), 5e-2)


def test_loading_for_memory_builds_no_dense_weight(path):
    zs.save(zs.accelerate(pruned(GatedMlp()), torch.randn(3, 32), goal="memory"), path)
    built = []

    def build():
        model = GatedMlp()
        built.extend(parameter.device.type for parameter in model.parameters())
        return model

    fast = zs.load(path, build)
    assert set(built) == {"meta"}
    assert all(layer.packed and layer.dense_microseconds is None for layer in zs.explain(fast).layers)
    assert all(each.ndim == 1 or isinstance(each, zs.PackedWeight) for each in fast.parameters())


def test_modules_on_different_devices(path):
    zs.save(zs.accelerate(pruned(GatedMlp()), torch.randn(3, 32), goal="memory"), path)
    fast = zs.load(path, GatedMlp, device={"": "cpu", "down": "meta"})
    assert (fast.up.weight.device.type, fast.down.weight.device.type) == ("cpu", "meta")
    assert zs.load(path, GatedMlp, device="meta")(torch.ones(2, 32, device="meta")).shape == (2, 32)
    with pytest.raises(zs.ZeroskipError, match="'downs', which is not a module"):
        zs.load(path, GatedMlp, device={"downs": "cpu"})


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.head.weight = self.embedding.weight
        self.first = self.second = nn.Linear(16, 16)
        self.register_buffer("noise", torch.randn(16), persistent=False)
        self.register_buffer("steps", torch.tensor(3))
        self.plain = torch.arange(16.0)

    def forward(self, ids):
        return self.head(
            self.second(self.first(self.embedding(ids) + self.noise) * self.plain.to(self.noise))
        )


@pytest.mark.parametrize("accelerated", [False, True])
def test_ties_shared_modules_and_hidden_buffers(path, accelerated):
    model, ids = pruned(Tied()), torch.randint(32, (2, 3))
    zs.save(zs.accelerate(model, ids, goal="memory") if accelerated else model, path)
    loaded = zs.load(path, Tied)
    assert loaded.head.weight is loaded.embedding.weight
    assert "noise" not in loaded.state_dict()
    assert_same(loaded, model, ids)


@pytest.mark.parametrize("use", [lambda model: model.to("cpu"), lambda model: model.up.weight.data.numpy()])
def test_a_factory_that_needs_its_parameters(path, use):
    def build():
        use(model := GatedMlp())
        return model

    zs.save(model := pruned(GatedMlp()), path)
    assert_equal_state(zs.load(path, build), model)


@pytest.mark.parametrize(
    ("keep", "fetch"),
    [
        (lambda x: x, lambda kept: kept),
        (lambda x: {"a": [types.SimpleNamespace(x=x)]}, lambda kept: kept["a"][0].x),
        (lambda x: lambda: x, lambda kept: kept()),
        (lambda x: x.device, lambda kept: torch.ones(4, device=kept)),
    ],
)
def test_nothing_is_left_on_the_meta_device(path, keep, fetch):
    def build():
        model = nn.Sequential(nn.Linear(4, 4))
        model[0].kept = keep(model[0].weight.new_ones(4))
        return model

    zs.save(build(), path)
    assert fetch(zs.load(path, build)[0].kept).tolist() == [1, 1, 1, 1]
    with torch.device("meta"):
        empty = build()
    with pytest.raises(zs.ZeroskipError, match=r"'0.kept' is on the meta device"):
        zs.load(path, empty)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_meta_model_whose_modules_derive_their_weights(path):
    def build():
        normed = [norm(nn.Linear(4, 4)) for norm in (nn.utils.weight_norm, nn.utils.spectral_norm)]
        return nn.Sequential(*normed, nn.GRU(4, 4)).eval()

    zs.save(model := build(), path)
    with torch.device("meta"):
        empty = build()
    zs.load(path, empty)
    assert torch.equal(empty[0].weight, model[0].weight)
    assert torch.equal(empty(torch.ones(2, 4))[0], model(torch.ones(2, 4))[0])


@pytest.mark.parametrize("start", ["plain", "float64", "meta", "masked"])
def test_an_optimizer_made_before_loading_trains_the_model(path, start):
    saved, x = pruned(GatedMlp()), torch.randn(3, 32)
    zs.save(saved, path)
    model = GatedMlp().to({"float64": torch.float64, "meta": "meta"}.get(start, "cpu"))
    if start == "masked":
        prune.l1_unstructured(model.up, "weight", 0.5)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, saved)]
    zs.load(path, model)
    for each, optimizer in zip((model, saved), optimizers, strict=True):
        each(x).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
def test_a_tie_that_the_file_lacks_is_undone(path, tie):
    saved, model = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model[1].weight = tie(model[0].weight)
    zs.save(saved, path)
    assert_equal_state(zs.load(path, model), saved)


def test_live_masks_are_saved_applied(path):
    model = GatedMlp()
    prune.l1_unstructured(model.up, "weight", 0.8)
    zs.save(model, path)
    assert torch.equal(zs.load(path, GatedMlp).up.weight, model.up.weight)
    assert hasattr(model.up, "weight_mask")


def test_the_examples_values_stay_out_of_the_file(path):
    zs.save(zs.accelerate(pruned(Tied()), torch.tensor([[29, 23, 31]])), path)
    assert manifest_of(path)["acceleration"]["example"]["tuple"][0] == {
        "tuple": [{"tensor": [1, 3], "dtype": "int64", "order": [0, 1], "fill": 1}]
    }


def test_an_example_that_cannot_be_saved_leaves_the_model_packed(path):
    class Sliced(GatedMlp):
        def forward(self, x, rows=slice(None)):
            return super().forward(x[rows])

    model = pruned(Sliced())
    zs.save(zs.accelerate(model, (torch.randn(3, 32), slice(2))), path)
    fast = zs.load(path, Sliced)
    assert all(layer.packed for layer in zs.explain(fast).layers)
    assert "Not tuned" in zs.explain(fast).notes[0]
    assert_same(fast, model, torch.randn(3, 32))


def swapped(name, module):
    model = TinyResNet()
    model.set_submodule(name, module)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (GatedMlp, "the model has no 'stem.0.weight'"),
        (lambda: TinyResNet(32), r"'stem.0.weight' is \[16, 3, 3, 3\] in the file"),
        (lambda: TinyResNet(stride=3), r"'blocks.1.conv1' has stride \[2, 2\] in the file and \[3, 3\]"),
        (lambda: swapped("stem.2", nn.PReLU()), "the file has no 'stem.2.weight'"),
        (
            lambda: swapped("fc", type("Head", (nn.Linear,), {})(32, 10)),
            "has class Linear in the file and Head",
        ),
    ],
)
def test_another_architecture_is_refused_and_left_alone(path, build, message):
    zs.save(tiny_resnet(), path)
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(
        zs.ZeroskipError, match=f"model.safetensors: it holds another architecture.*{message}"
    ):
        zs.load(path, model)
    assert_equal_state(model, before)


def test_indices_are_checked_even_when_the_checksums_match(path):
    zs.save(pruned(GatedMlp()), path)
    tensors, manifest = contents(path)
    tensors["up.weight:columns"][-1] = 10**6
    rewrite(path, tensors, manifest)
    with pytest.raises(zs.ZeroskipError, match=r"'up.weight', 'columns' holds an index outside"):
        zs.load(path, GatedMlp)


def test_a_table_is_not_loaded_into_a_layer_of_its_shape(path):
    zs.save(nn.Sequential(nn.Embedding(8, 8)), path)
    with pytest.raises(zs.ZeroskipError, match="another architecture"):
        zs.load(path, nn.Sequential(nn.Linear(8, 8, bias=False)))


def test_version_1_lists_no_conv1d(path):
    zs.save(model := nn.Sequential(nn.Conv1d(4, 4, 3)), path)
    tensors, manifest = contents(path)
    rewrite(path, tensors, manifest | {"layers": {}}, version="1")
    assert_equal_state(zs.load(path, lambda: nn.Sequential(nn.Conv1d(4, 4, 3))), model)


def test_what_a_later_release_wrote_asks_for_an_upgrade(path):
    zs.save(pruned(GatedMlp()), path)
    tensors, manifest = contents(path)
    rewrite(path, tensors, manifest, version="3")
    with pytest.raises(zs.ZeroskipError, match=r"format version is '3'.*Upgrade"):
        zs.load(path, GatedMlp)
    manifest["tensors"]["up.weight"]["packed"]["format"] = "hexagons"
    rewrite(path, tensors, manifest)
    with pytest.raises(zs.ZeroskipError, match=r"'hexagons' is unknown.*Upgrade"):
        zs.load(path, GatedMlp)


def test_any_damage_is_an_error_or_harmless(path):
    model, rng = pruned(GatedMlp(16)), random.Random(0)
    zs.save(model, path)
    whole, refused = path.read_bytes(), 0
    for trial in range(200):
        place = rng.randrange(len(whole))
        flipped = bytes([whole[place] ^ 1 << rng.randrange(8)])
        path.write_bytes(whole[:place] + (flipped + whole[place + 1 :] if trial % 8 else b""))
        try:
            assert_equal_state(zs.load(path, lambda: GatedMlp(16)), model)
        except zs.ZeroskipError:
            refused += 1
    assert refused > 190


def test_any_manifest_is_an_error_or_a_working_model(path):
    model, rng, x = pruned(nn.Sequential(nn.Linear(8, 16))), random.Random(0), torch.randn(2, 8)
    zs.save(zs.accelerate(model, x, goal="memory", tune_for=[4]), path)
    tensors, manifest = contents(path)
    del manifest["contents"]
    refused = 0
    for table, key in list(places_in(manifest)):
        original = table[key]
        for table[key] in rng.sample([None, -1, 2**40, "x", [], {}, [2**31, 2**31], 1.5, True], 3):
            rewrite(path, tensors, manifest)
            try:
                assert_same(zs.load(path, lambda: nn.Sequential(nn.Linear(8, 16))), model, x)
            except zs.ZeroskipError:
                refused += 1
        table[key] = original
    assert refused > 50


@pytest.mark.parametrize("text", ["{", "[]", "{}", "[" * 10**5, " " * 2**24], ids=lambda text: text[:2])
def test_a_manifest_that_is_no_manifest(path, text):
    digest = hashlib.sha256(text.encode()).hexdigest()
    save_file({}, path, {"zeroskip.version": "1", "zeroskip.manifest": text, "zeroskip.sha256": digest})
    with pytest.raises(zs.ZeroskipError, match="the limit is" if text.isspace() else "makes no sense"):
        zs.load(path, GatedMlp)


def test_sizes_past_the_limit_are_neither_saved_nor_loaded(path):
    def example(*shape):
        tensor = {"tensor": shape, "dtype": "float32", "order": list(range(len(shape))), "fill": 0}
        return json.loads(json.dumps({"tuple": [{"tuple": [tensor]}, {"dict": {}}]}))

    zs.save(GatedMlp(), path)
    tensors, manifest = contents(path)
    for first, sizes, kept in (
        (example(3, 32), [2**20 - 1, 2**20, 1], [2**20 - 1, 1]),
        (example(1, 3, 224, 224), [10**5, 8], [8]),
        (example(3, 32), [example(2**24, 32)] * 3, [example(2**24, 32)]),
        (example(2**40, 0), [4], []),
    ):
        request = Request("speed", None, True, first, sizes)
        assert request.within_limits().tune_for == kept
        rewrite(path, tensors, manifest | {"acceleration": request._asdict()})
        with pytest.raises(zs.ZeroskipError, match="pass the limit"):
            zs.load(path, pytest.fail)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    (tmp_path / "loop").symlink_to("loop")
    for name, message in (("pipe", "regular"), ("link", "regular"), ("loop", "links"), (".", "folder")):
        with pytest.raises(zs.ZeroskipError, match=message):
            zs.save(GatedMlp(), tmp_path / name)
    assert pipe.is_fifo()


def test_files_that_are_not_models(path, tmp_path):
    save_file({"weight": torch.ones(2)}, path)
    for given, message in (
        (path, "read_checkpoint"),
        (tmp_path, "folder"),
        (tmp_path / "no", "no such file"),
        (3, "path"),
    ):
        with pytest.raises(zs.ZeroskipError, match=message):
            zs.load(given, GatedMlp)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float16"}, "dtype must be"),
        ({"device": "gpu"}, "cannot use device='gpu'"),
        ({"model_or_factory": "resnet50"}, "function that builds one"),
        ({"model_or_factory": dict}, "factory returned a dict"),
    ],
)
def test_bad_arguments(path, arguments, message):
    zs.save(GatedMlp(), path)
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.load(path, **{"model_or_factory": GatedMlp} | arguments)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half a file")
        raise OSError(28, "No space left on device")

    class WithExtraState(GatedMlp):
        def get_extra_state(self):
            return {"step": 1}

    zs.save(GatedMlp(), path)
    before = path.read_bytes()
    monkeypatch.setattr(container, "save_file", fill_the_disk)
    for model, message in (
        (GatedMlp(), "No space left"),
        (GatedMlp().to("meta"), "meta"),
        (WithExtraState(), "_extra_state"),
    ):
        with pytest.raises(zs.ZeroskipError, match=message):
            zs.save(model, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_file_has_ordinary_permissions_and_a_link_is_followed(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "ordinary").touch()
    zs.save(GatedMlp(), tmp_path / "link")
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
