import argparse
import contextlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import zeroskip as zs


def build():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 12))


def assert_same(state, wanted):
    assert state.keys() == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(state[name], tensor, rtol=0, atol=0)


def pickled(contents, **options):
    file = io.BytesIO()
    torch.save(contents, file, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "weights.pt"

    def read(contents):
        path.write_bytes(contents if isinstance(contents, bytes) else pickled(contents))
        return zs.read_checkpoint(path)

    return read


@pytest.fixture
def state():
    return dict(build().state_dict())


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        safetensors.torch.save,
        lambda state: pickled(state, _use_new_zipfile_serialization=False),
        lambda state: {"state_dict": prefixed("module.", state), "epoch": 3},
        lambda state: {"model": prefixed("_orig_mod.module.", state), "ema": {"x": torch.ones(2)}},
        lambda state: {"model": {"state_dict": state}},
        lambda state: {"student": state, "loss": torch.tensor(0.1)},
        lambda state: {
            "model": state,
            "args": argparse.Namespace(output=Path("runs")),
            "best": np.float64(0.9),
            "history": np.arange(3),
            "optimizer": torch.optim.Adam(build().parameters()).state_dict(),
        },
        lambda state: {**state, "3.weight": state["3.weight"].to_sparse()},
    ],
)
def test_wrappers_and_prefixes(read, state, wrap):
    assert_same(read(wrap(state)), state)


def test_a_submodule_called_module_keeps_its_name(read):
    state = {"module.weight": torch.ones(2), "head.weight": torch.ones(2)}
    assert_same(read(state), state)


def write_shards(folder, state):
    names = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
    places = {key: names[index % 2] for index, key in enumerate(state)}
    for name in names:
        safetensors.torch.save_file({key: state[key] for key in state if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return [folder / name for name in names]


def test_shards(tmp_path, state):
    first, second = write_shards(tmp_path, state)
    index = tmp_path / "model.safetensors.index.json"
    for path in (tmp_path, index, str(second)):
        assert_same(zs.read_checkpoint(path), state)
    index.unlink()
    assert_same(zs.read_checkpoint(tmp_path), state)
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(zs.ZeroskipError, match=f"shard {second.name}: it is cut short"):
        zs.read_checkpoint(first)
    second.unlink()
    with pytest.raises(zs.ZeroskipError, match=f"{second.name} is missing"):
        zs.read_checkpoint(tmp_path)


def test_any_shard_leads_to_all_however_they_are_named(tmp_path):
    wanted = {name: torch.randn(2) for name in "abc"}
    for folder, form in (
        (tmp_path / "x", "model-{}-of-2.safetensors"),
        (tmp_path / "y", "part{}.safetensors"),
    ):
        folder.mkdir()
        places = {name: form.format(number) for number, name in enumerate(wanted)}
        for name, file in places.items():
            safetensors.torch.save_file({name: wanted[name]}, folder / file)
        (folder / "any.index.json").write_text(json.dumps({"weight_map": places}))
        for file in places.values():
            assert_same(zs.read_checkpoint(folder / file), wanted)
    (tmp_path / "x" / "any.index.json").unlink()
    assert_same(zs.read_checkpoint(tmp_path / "x"), wanted)


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"weight": "../other.safetensors"}}))
    with pytest.raises(zs.ZeroskipError, match="beside their index"):
        zs.read_checkpoint(tmp_path)


def test_a_folder_must_hold_one_checkpoint(tmp_path, state):
    torch.save(state, tmp_path / "best.PTH")
    (tmp_path / "config.json").write_text("// A training script's own.")
    assert_same(zs.read_checkpoint(tmp_path), state)
    torch.save(state, tmp_path / "last.pth")
    with pytest.raises(zs.ZeroskipError, match=r"best.PTH, last.pth"):
        zs.read_checkpoint(tmp_path)


def test_torch_prune(read):
    model = build()
    for module, name in ((model[0], "weight"), (model[0], "weight"), (model[3], "bias")):
        prune.l1_unstructured(module, name, 0.5)
    with torch.no_grad():
        model[0].weight_orig[model[0].weight_mask == 0] = -torch.inf
    state = read(model.state_dict())
    build().load_state_dict(state)
    assert torch.equal(state["0.weight"], model[0].weight)
    assert torch.equal(state["3.bias"], model[3].bias)
    assert not state["0.weight"][model[0].weight_mask == 0].signbit().any()


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_no_mask(read, normalise):
    state = normalise(nn.Linear(4, 4)).state_dict()
    assert_same(read(state), state)


def test_ao_pruning_needs_its_sparsifier(read):
    from torch.ao.pruning import WeightNormSparsifier

    model, sparsifier = build(), WeightNormSparsifier(0.5, (1, 4))
    sparsifier.prepare(model, [{"tensor_fqn": "3.weight"}])
    sparsifier.step()
    with pytest.raises(zs.ZeroskipError, match=r"'3.weight'.*squash_mask"):
        read(model.state_dict())
    state = read({"model": model.state_dict(), "sparsifier": sparsifier.state_dict()})
    sparsifier.squash_mask()
    assert_same(state, model.state_dict())
    assert (state["3.weight"] == 0).float().mean() == 0.5


def test_asp_and_modelopt(read, state):
    conv, linear = (zs.mask(state[name], "2:4") for name in ("0.weight", "3.weight"))
    wanted = {**state, "0.weight": state["0.weight"] * conv, "3.weight": state["3.weight"] * linear}
    asp = {"0.__weight_mma_mask": conv, "0.__weight_mma_pruned_p": state["0.weight"] * ~conv}
    assert_same(read({**wanted, **asp}), wanted)
    modelopt = {**state, "0._weight_mask": conv, "3._weight_mask": linear}
    assert_same(read({"modelopt_state": {"version": "1"}, "model_state_dict": modelopt}), wanted)


def compressed(prefix, weight, kept, *, two_four=False):
    values, shape = weight[kept], torch.tensor(weight.shape)
    parts = {"bitmask": torch.from_numpy(np.packbits(kept.numpy(), axis=-1, bitorder="little"))}
    if two_four:
        parts |= {"compressed": values.view(len(weight), -1), "shape": shape.view(2, 1)}
    else:
        counts = kept.sum(-1).reshape(-1)
        parts |= {"compressed": values, "shape": shape, "row_offsets": counts.cumsum(0) - counts}
    return prefixed(prefix, parts)


def test_a_bitmask_starts_at_its_least_significant_bit(read):
    parts = {
        "compressed": torch.tensor([1.0, 2.0, 3.0]),
        "bitmask": torch.tensor([[0b10, 0b1], [0b1, 0]], dtype=torch.uint8),
        "shape": torch.tensor([2, 9]),
        "row_offsets": torch.tensor([0, 2]),
    }
    assert read(prefixed("fc.", parts))["fc.weight"].tolist() == [[0, 1, 0, 0, 0, 0, 0, 0, 2], [3] + [0] * 8]


@pytest.mark.parametrize("prefix", ["fc.", "fc.weight."])
@pytest.mark.parametrize("two_four", [False, True])
def test_compressed_tensors_across_shards(tmp_path, prefix, two_four):
    kept = zs.mask(torch.randn(6, 20), "2:4") if two_four else torch.rand(6, 20) < 0.3
    weight, norm = (torch.randn(6, 20) * kept).bfloat16(), torch.tensor([1.0, 0, 2])
    weight[0] = 0
    parts = compressed(prefix, weight, kept, two_four=two_four)
    write_shards(tmp_path, parts | compressed(prefix.replace("fc", "norm"), norm, norm != 0))
    assert_same(zs.read_checkpoint(tmp_path), {"fc.weight": weight, "norm.weight": norm})


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("scale_shape", [(1,), (4, 1), (4, 2)])
def test_quantized_values_are_scaled(read, dtype, scale_shape):
    kept = zs.mask(torch.randn(4, 8), "2:4")
    levels, scale = torch.randint(-8, 8, (4, 8)).float() * kept, torch.rand(scale_shape).half()
    parts = compressed("fc.", levels, kept, two_four=True)
    parts |= {
        "fc.compressed": parts["fc.compressed"].to(dtype),
        "fc.weight_scale": scale,
        "fc.input_scale": torch.ones(1),
    }
    wanted = (levels.view(4, scale_shape[-1], -1) * scale[..., None]).view(4, 8).half()
    assert_same(read(safetensors.torch.save(parts)), {"fc.weight": wanted})


def test_early_compressed_tensors_keep_every_name(read):
    levels, scale, token = (
        torch.randint(-9, 9, (4, 8), dtype=torch.int8),
        torch.rand(4, 1),
        torch.randn(1, 1, 3),
    )
    parts = prefixed(
        "count.", {"compressed": torch.tensor([7]), "shape": torch.zeros(0), "bitmask": torch.ones(1)}
    )
    for name, tensor in {"fc.weight": levels, "fc.weight_scale": scale, "token": token}.items():
        parts |= compressed(f"{name}.", tensor, tensor != 0)
    assert_same(read(parts), {"fc.weight": levels * scale, "token": token, "count": torch.tensor(7)})


def read_with_config(folder, state, quantization):
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return zs.read_checkpoint(folder)


def scheme(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}, "transform_config": {}}


@pytest.mark.parametrize(
    ("shape", "block", "suffix", "config"),
    [
        ((240, 256), (128, 128), "_scale", scheme(block_structure=[128, 128])),
        ((6, 8), (4, 4), "_scale", scheme(block_structure="4x4")),
        ((2, 6), (1, 4), "_scale", scheme(group_size=4)),
        ((3, 6, 5), (4, 2), "_scale_inv", {"weight_block_size": [4, 2]}),
        ((256, 128), (128, 128), "_scale_inv", None),
    ],
)
def test_blocks_have_the_size_that_the_config_gives(tmp_path, shape, block, suffix, config):
    levels = torch.randn(shape).to(torch.float8_e4m3fn)
    scale = torch.rand(levels[..., :: block[0], :: block[1]].shape)
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    state = {"fc.weight": levels, f"fc.weight{suffix}": scale, "attention.k_scale": torch.ones(())}
    wanted = levels.float() * spread[..., : shape[-2], : shape[-1]]
    assert_same(read_with_config(tmp_path, state, config), {"fc.weight": wanted})


def test_bytes_packed_into_words(read):
    parts = {
        "weight_packed": torch.tensor([[0x7F80FF00, 0x81], [0x01020304, 0x80]], dtype=torch.int32),
        "weight_shape": torch.tensor([2, 5]),
        "weight_scale": torch.tensor([[2.0], [1.0]]),
        "weight_zero_point": torch.tensor([[0x7F80]], dtype=torch.int32),
    }
    assert read(parts)["weight"].tolist() == [[-256, 254, 0, -2, 2], [-123, -124, -125, -126, 1]]


def test_what_a_config_says_of_plain_weights(tmp_path):
    state = {"fc.weight": torch.randn(2, 2)}
    scales = {"fc.weight_scale": torch.ones(1), "fc.input_scale": torch.ones(1)}
    assert_same(read_with_config(tmp_path, state | scales, scheme() | {"format": "dense"}), state)
    assert_same(read_with_config(tmp_path, state | scales, None), state | scales)
    for config, cause in (
        ({"transform_config": {"u": 1}}, "transform_config"),
        (scheme(group_size="a"), "no sense"),
    ):
        with pytest.raises(zs.ZeroskipError, match=cause):
            read_with_config(tmp_path, state, config)


class WritesWhenOpened:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_a_file_is_run(read, state, tmp_path):
    for contents in ({"model": state, "extra": WritesWhenOpened(tmp_path / "proof")}, build()):
        with pytest.raises(zs.ZeroskipError, match="would run code"):
            read(contents)
    assert not (tmp_path / "proof").exists()


def inflating():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
        archive.filelist[0].file_size = 2**40
    return file.getvalue()


EYE = compressed("fc.", torch.eye(4), torch.eye(4) != 0)
FP8, WORDS = torch.ones(240, 256).to(torch.float8_e4m3fn), torch.ones(2, 2, dtype=torch.int32)
BAD_FILES = {
    "cut short": [
        pickled(EYE)[:-40],
        safetensors.torch.save(EYE)[:-1],
        (2**39).to_bytes(8, "little") + b"{}",
    ],
    "neither a safetensors": [b"", b"<html>Not found</html>"],
    "git lfs pull": [b"version https://git-lfs.github.com/spec/v1\n"],
    "no state dict": [torch.ones(3)],
    "not clear which": [{}, {"model": EYE, "net": EYE}],
    "'generator', 'critic'": [{"generator": EYE, "critic": EYE}],
    "two different 'bias'": [{"bias": torch.ones(2), "_orig_mod.bias": torch.zeros(2)}],
    "'fc.weight' twice": [EYE | {"fc.weight": torch.eye(4)}],
    "list of tensors": [{"bias": torch.ones(2), "_packed_params": (torch.eye(2), None)}],
    "pickle protocol 4": [
        pickled(EYE, pickle_protocol=4, _use_new_zipfile_serialization=x) for x in (True, False)
    ],
    "weight_scale to bring": [
        {"weight": FP8},
        {"weight": WORDS.char(), "SCB": torch.ones(2)},
        {"qweight": WORDS},
    ],
    "which block": [{"weight": FP8, "weight_scale": torch.ones(shape)} for shape in ((2, 2), (7, 2), (3,))],
    "plain 8-bit": [
        {"weight_packed": WORDS, "weight_shape": torch.tensor([2, 16])},
        {"weight_packed": WORDS},
    ],
    "unsupported quantization": [{"weight": WORDS.char(), "weight_scale_inv": torch.ones(1)}],
    "limit": [inflating(), {"weight": torch.zeros(1).expand(10**6, 10**6)}],
    "its mask": [{"weight_orig": torch.ones(2, 2), "weight_mask": torch.ones(2)}],
    "meta": [{"weight": torch.ones(2, device="meta")}],
    "3 values for 4": [EYE | {"fc.compressed": torch.ones(3)}],
    "bitmask of": [EYE | {"fc.shape": torch.tensor([10**9, 10**9])}],
    "row_offsets": [EYE | {"fc.row_offsets": torch.arange(5)}],
    "lacks its 'bitmask'": [{name: part for name, part in EYE.items() if name != "fc.bitmask"}],
    "damaged": [{"weight": torch.sparse_coo_tensor([[0], [7]], [1.0], (2, 2), check_invariants=False)}],
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(read, cause):
    for contents in BAD_FILES[cause]:
        with pytest.raises(zs.ZeroskipError, match=f"weights.pt: .*{cause}"):
            read(contents)


MASKED = {"weight_orig": torch.ones(2, 2), "weight_mask": torch.eye(2), **EYE}
SAMPLES = [
    pickled({"model": MASKED}),
    pickled(MASKED, _use_new_zipfile_serialization=False),
    safetensors.torch.save(MASKED),
]


@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.floats(0, 1), st.binary(min_size=1, max_size=2))
def test_a_damaged_file_gives_tensors_or_our_error(read, sample, where, noise):
    at = int(where * len(sample))
    for content in (sample[:at], sample[:at] + noise + sample[at + len(noise) :]):
        with contextlib.suppress(zs.ZeroskipError):
            assert all(isinstance(tensor, torch.Tensor) for tensor in read(content).values())


def test_a_file_that_save_wrote(tmp_path):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    zs.prune(model, "shuffled:16", 0.75)
    model[3].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    zs.save(model, tmp_path / "model.safetensors")
    assert_same(zs.read_checkpoint(tmp_path), model.state_dict())
