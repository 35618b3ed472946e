"""A head that shares the embedding gets rounded weights of its own, and nothing ties it again."""

import pytest
import torch
from model_cases import call, layers_of

import zeroskip as zs
from zeroskip._pruning import quantizer

transformers = pytest.importorskip("transformers")

IDS = torch.arange(48).view(4, 12)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def assert_untied(model, table, head):
    model.tie_weights()
    assert not model.config.tie_word_embeddings
    state = model.state_dict()
    assert torch.equal(state["model.embed_tokens.weight"], table)
    assert torch.equal(state["lm_head.weight"], head)


@pytest.mark.usefixtures("untraced")
def test_it_runs_packed_and_survives_every_round_trip(tmp_path):
    model = llama()
    table = model.lm_head.weight.clone()
    zs.quantize(model, "int8", include=["lm_head"], calibration=[IDS])
    head = model.lm_head.weight.clone()
    assert not torch.equal(head, table)
    fast = zs.accelerate(model, IDS, goal="memory", compile=False)
    assert layers_of(fast)["lm_head"].kernel == "cpu"
    torch.testing.assert_close(call(fast, IDS).logits, call(model, IDS).logits, rtol=0, atol=0.01)
    zs.save(model, path := tmp_path / "file")
    model.save_pretrained(tmp_path)
    opened = type(model).from_pretrained(tmp_path)
    for each in (model, fast, zs.to_dense(fast), zs.load(path), zs.load(path, llama), opened):
        assert_untied(each, table, head)


def test_an_offloaded_head(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "lm_head"], "disk")
    offloaded = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    for each in (model, offloaded):
        zs.quantize(each, "int8", include="lm_head")
    assert torch.equal(call(offloaded, IDS).logits, call(model, IDS).logits)


def test_other_ties_stay():
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    zs.quantize(model, "int8-weights", include="lm_head")
    model.tie_weights()
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is not model.shared.weight is model.decoder.embed_tokens.weight


def test_the_tie_stays_by_default_and_after_a_failure(monkeypatch):
    zs.quantize(model := llama(), "int8")
    monkeypatch.setattr(quantizer, "_install", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        zs.quantize(model, "int8", include="lm_head")
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is model.model.embed_tokens.weight
