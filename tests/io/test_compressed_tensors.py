"""Checkpoints of compressed-tensors keep their eight bits."""

import json

import numpy as np
import pytest
import torch
import transformers
from command_line import MLP, small_mlp
from safetensors.torch import save_file
from torch import nn

import zeroskip as zs
from zeroskip._cli.sources import ModelRequest, open_model
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import quantization_of

FP8 = torch.float8_e4m3fn
STATIC, DYNAMIC = {"strategy": "tensor", "dynamic": False}, {"strategy": "token", "dynamic": True}


def group(kind="int", inputs=STATIC, targets=("Linear",), **weights):
    plain = {"num_bits": 8, "type": kind, "symmetric": True}
    return {"targets": targets, "weights": plain | weights, "input_activations": inputs and plain | inputs}


def rounded(state, names, kind="int", inputs=STATIC, per_row=True, dtype=torch.bfloat16):
    """With those layers 2:4 and in eight bits. As the library does, it scales int8 to 127.5."""
    state, (low, high) = dict(state), (-128, 127) if kind == "int" else (-448, 448)
    for name in names:
        weight = state[f"{name}.weight"] * zs.mask(state[f"{name}.weight"], "2:4")
        largest = weight.abs().amax(1, keepdim=True) if per_row else weight.abs().max().view(1)
        scale = state[f"{name}.weight_scale"] = (largest * 2 / (high - low)).to(dtype)
        values = (weight / scale).clamp(low, high)
        state[f"{name}.weight"] = values.round().to(torch.int8) if kind == "int" else values.to(FP8)
        if inputs == STATIC:
            state[f"{name}.input_scale"] = ((3 + torch.rand(1)) / high).to(dtype)
    return state


def write(folder, state, *groups, bitmask=False, config=None, **settings):
    state = {name: tensor.clone() for name, tensor in state.items()}
    for name in [name.removesuffix("weight_scale") for name in state if bitmask and "weight_scale" in name]:
        weight = state.pop(f"{name}weight")
        kept = zs.mask(weight.float(), "2:4")
        state[f"{name}compressed"] = weight.view(torch.int8)[kept].view(len(weight), -1).view(weight.dtype)
        state[f"{name}bitmask"] = torch.from_numpy(np.packbits(kept.numpy(), axis=-1, bitorder="little"))
        state[f"{name}shape"] = torch.tensor(weight.shape).view(2, 1)
    save_file(state, folder / "model.safetensors")
    settings |= {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}
    (folder / "config.json").write_text(json.dumps((config or {}) | {"quantization_config": settings}))
    return folder


def precisions(model):
    found = {layer.name: quantization_of(layer) for layer in find_layers(model)}
    return {name: (each.precision, each.is_static) for name, each in found.items() if each}


def assert_holds(layer, state, name):
    found, values = quantization_of(layer), state[f"{name}.weight"]
    input_scale = state.get(f"{name}.input_scale", torch.ones(1)).float()
    wanted = values.clamp(min=-127) if values.dtype == torch.int8 else values
    assert torch.equal(found.values_of(layer.weight).float(), wanted.float())
    assert (found.input_scales == input_scale).all()
    assert (found.scales == state[f"{name}.weight_scale"].float().flatten() * input_scale).all()


@pytest.mark.parametrize(
    ("kind", "inputs", "per_row", "bitmask", "dtype", "wanted"),
    [
        ("int", STATIC, True, True, torch.float32, ("int8", True)),
        ("int", DYNAMIC, False, False, torch.bfloat16, ("int8", False)),
        ("int", None, True, True, torch.float16, ("int8-weights", False)),
        ("float", STATIC, False, False, torch.bfloat16, ("fp8", True)),
        ("float", DYNAMIC, True, True, torch.float32, ("fp8", False)),
    ],
)
def test_layers_get_the_checkpoints_values_and_scales(
    tmp_path, kind, inputs, per_row, bitmask, dtype, wanted
):
    state = rounded(small_mlp().state_dict(), ["0", "2"], kind, inputs, per_row, torch.float16)
    write(tmp_path, state, group(kind, inputs), bitmask=bitmask)
    model = zs.load(tmp_path / "model.safetensors" if bitmask else tmp_path, small_mlp, dtype=dtype)
    assert precisions(model) == {"0": wanted, "2": wanted}
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert torch.equal(model[4].weight, state["4.weight"].to(dtype))
    for layer in find_layers(model)[:2]:
        assert_holds(layer, state, layer.name)
    small_mlp().load_state_dict(zs.read_checkpoint(tmp_path))


@pytest.mark.usefixtures("untraced")
def test_a_static_layer_computes_the_checkpoints_arithmetic(tmp_path):
    state, x = rounded(small_mlp().state_dict(), ["2"]), torch.randn(5, 64) * 2
    assert (state["2.weight"] == -128).any()
    layer = zs.load(write(tmp_path, state, group()), small_mlp())[2]
    step = state["2.input_scale"].double()
    weight = state["2.weight"].clamp(min=-127) * state["2.weight_scale"].double()
    wanted = ((x / step).round().clamp(-128, 127) * step @ weight.T + state["2.bias"]).float()
    torch.testing.assert_close(layer(x), wanted)
    fast = zs.accelerate(nn.Sequential(layer), x, goal="memory")
    assert (fast[0].weight.precision, str(fast[0].weight.pattern)) == ("int8", "2:4")
    torch.testing.assert_close(fast(x), wanted)


def test_each_layer_takes_the_group_that_names_it_most_closely(tmp_path):
    state = rounded(rounded(small_mlp().state_dict(), ["0", "4"]), ["2"], "float", DYNAMIC)
    groups = group("int", None, ["4"]), group("float", DYNAMIC, ["re:[24]"]), group()
    found = precisions(zs.load(write(tmp_path, state, *groups), small_mlp))
    assert found == {"0": ("int8", True), "2": ("fp8", False), "4": ("int8-weights", False)}


def test_weights_that_were_saved_before_rounding_are_rounded(tmp_path):
    state = rounded(plain := small_mlp().state_dict(), ["2"], dtype=torch.float32)
    unrounded = plain["2.weight"] * zs.mask(plain["2.weight"], "2:4")
    write(tmp_path, state | {"2.weight": unrounded}, group(), format="dense")
    layer = find_layers(zs.load(tmp_path, small_mlp))[1]
    # A row's largest weight lies on a tie.
    assert (quantization_of(layer).values_of(layer.weight).int() - state["2.weight"]).abs().max() <= 1


@pytest.mark.parametrize(
    ("scheme", "changes", "reason"),
    [
        (group(inputs=STATIC | {"symmetric": False}), {}, "asymmetric"),
        (group(), {"2.weight_zero_point": torch.ones(64, 1, dtype=torch.int8)}, "asymmetric"),
        (group(strategy="group", group_size=32), {"2.weight_scale": torch.rand(64, 2)}, "groups or blocks"),
        (group(inputs=DYNAMIC | {"strategy": "group"}), {}, "groups or blocks"),
        (group("float", None), {}, "fp8 weights and floating-point inputs"),
        (group(num_bits=4), {}, "eight bits"),
        (group("float"), {}, "torch.int8"),
        (group(), {"2.input_scale": torch.zeros(1)}, "not positive"),
    ],
)
def test_any_other_scheme_runs_in_floating_point_and_says_why(tmp_path, scheme, changes, reason):
    write(tmp_path, rounded(small_mlp().state_dict(), ["2"]) | changes, scheme)
    with pytest.warns(UserWarning, match=f"1 of 1 quantized weights run in floating point: .*{reason}"):
        model = zs.load(tmp_path, small_mlp)
    assert not precisions(model)
    assert torch.equal(model[2].weight, zs.read_checkpoint(tmp_path)["2.weight"].float())


def test_what_does_not_fit_is_refused(tmp_path):
    state = rounded(small_mlp().state_dict(), ["2"])
    with pytest.raises(zs.ZeroskipError, match=r"2 are left over, such as 4\.bias"):
        zs.load(write(tmp_path, state, group()), small_mlp()[:3])
    with pytest.raises(zs.ZeroskipError, match="no regular expression"):
        zs.load(write(tmp_path, state, group(targets=["re:("])), small_mlp)
    with pytest.raises(zs.ZeroskipError, match="makes no sense"):
        zs.load(write(tmp_path, state, group() | {"input_activations": 8}), small_mlp)


def test_a_saved_model_beside_such_a_config_is_still_ours(tmp_path):
    model = zs.load(write(tmp_path, rounded(small_mlp().state_dict(), ["2"]), group()), small_mlp)
    zs.save(model, tmp_path / "ours.safetensors")
    assert precisions(zs.load(tmp_path / "ours.safetensors", small_mlp)) == {"2": ("int8", True)}


def test_weights_on_the_command_line(tmp_path):
    state = rounded(small_mlp().state_dict(), ["2"])
    write(tmp_path, {f"net.{name}": tensor for name, tensor in state.items()}, group())
    assert_holds(find_layers(open_model(ModelRequest(MLP, tmp_path)).model)[1], state, "2")


def test_a_language_model_with_a_tied_head(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, tie_word_embeddings=True, architectures=["LlamaForCausalLM"], **sizes
    )
    dense = transformers.LlamaForCausalLM(config)
    names = [layer.name for layer in find_layers(dense)[:-1]]
    state = rounded(dense.state_dict(), names, "float", DYNAMIC)
    del state["lm_head.weight"]
    write(tmp_path, state, group("float", DYNAMIC), bitmask=True, config=config.to_dict())
    loaded = zs.load(tmp_path, lambda: transformers.LlamaForCausalLM(config)).eval()
    opened = open_model(ModelRequest(str(tmp_path), tokens=4)).model
    for model in (loaded, opened):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        for layer in find_layers(model)[:-1]:
            assert_holds(layer, state, layer.name)
    ids = torch.arange(4)[None]
    assert torch.equal(loaded(ids).logits, opened(ids).logits)
