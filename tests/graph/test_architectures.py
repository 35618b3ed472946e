"""Real architectures, small: every eligible layer is packed, and the results are the dense model's."""

import pytest
import torch
from model_cases import assert_same, call, feature_major, images, layers_of, pruned  # noqa: F401
from torch import nn

import zeroskip as zs

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("feature_major")

models = torchvision.models


def regnet():
    config = timm.models.regnet.RegNetCfg(
        depth=6, w0=16, wa=16, wm=1.7, group_size=16, se_ratio=0.25, stem_width=16
    )
    return timm.models.RegNet(config, num_classes=16)


def vgg():
    model = models.VGG(models.vgg.make_layers([16, "M", 16, 32, "M"], batch_norm=True), init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(32 * 49, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 16))
    return model


def convnext():
    blocks = [models.convnext.CNBlockConfig(16, 32, 1), models.convnext.CNBlockConfig(32, None, 1)]
    return models.ConvNeXt(blocks, 0.1, layer_scale=0.5, num_classes=16)


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 16}

# Each with a layer, and what must be fused into it.
VISION = {
    "resnet": (
        lambda: timm.models.ResNet(timm.models.resnet.Bottleneck, [1, 1, 1, 1], 16, channels=(16,) * 4),
        "layer2.0.conv3",
        ("batch_norm", "residual", "relu"),
    ),
    "vgg": (vgg, "features.0", ("batch_norm", "relu", "max_pool")),
    "densenet": (
        lambda: models.DenseNet(16, (2, 2), 16, 2, num_classes=16),
        "features.denseblock1.denselayer2.conv1",
        ("batch_norm", "relu"),
    ),
    "timm densenet": (
        lambda: timm.models.DenseNet(16, (2, 2), 16, bn_size=2),
        "features.denseblock1.denselayer2.conv1",
        ("batch_norm", "relu"),
    ),
    "regnet": (regnet, "s2.b1.conv3.conv", ("batch_norm", "residual", "relu")),
    "mobilenet": (
        lambda: models.MobileNetV2(16, 0.25, [[1, 64, 1, 1], [2, 64, 2, 2]]),
        "features.3.conv.2",
        ("batch_norm", "residual"),
    ),
    "convnext": (convnext, "features.1.0.block.3", ("gelu",)),
    "timm convnext": (
        lambda: timm.models.ConvNeXt(num_classes=16, depths=(1,) * 4, dims=(16,) * 4, ls_init_value=0.5),
        "stages.0.blocks.0.mlp.fc1",
        ("gelu",),
    ),
    "vit": (lambda: timm.models.VisionTransformer(**VIT), "blocks.1.mlp.fc2", ("residual",)),
    "beit": (lambda: timm.models.Beit(**VIT), "blocks.1.mlp.fc1", ("gelu",)),
}


def check_round_trip(build, model, example, other, path):
    fast = zs.accelerate(model, example, goal="memory")
    zs.save(fast, path)
    loaded = zs.load(path, build)
    for each in (fast, loaded):
        assert type(each) is type(model)
        assert not zs.explain(each).notes
        assert all(layer.packed for layer in zs.explain(each).layers if layer.sparsity > 0.3)
        assert_same(each, model, other)
    assert [layer.fused for layer in zs.explain(loaded).layers] == [
        layer.fused for layer in zs.explain(fast).layers
    ]
    plain = zs.to_dense(loaded)
    assert repr(plain) == repr(model)
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    return loaded


@pytest.mark.parametrize("name", VISION)
def test_vision_models(name, tmp_path):
    build, layer, fused = VISION[name]
    fast = check_round_trip(build, pruned(build()), images(2, 32), images(3, 32), tmp_path / "model")
    assert layers_of(fast)[layer].fused == fused


SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, num_labels=16))


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, **TOKEN_IDS)
    )


def llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, num_key_value_heads=1, **TOKEN_IDS)
    )


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def text(build, batch, tokens):
    ids = torch.randint(1, 64, (batch, tokens))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"decoder_input_ids": ids} if build is t5 else {})


@pytest.mark.parametrize(
    ("build", "first_of_mlp"),
    [
        (bert, "bert.encoder.layer.1.intermediate.dense"),
        (gpt2, "transformer.h.1.mlp.c_fc"),
        (llama, "model.layers.1.mlp.gate_proj"),
        (t5, "decoder.block.0.layer.2.DenseReluDense.wi"),
    ],
)
def test_language_models(build, first_of_mlp, tmp_path):
    model = pruned(build())
    fast = check_round_trip(build, model, text(build, 2, 6), text(build, 3, 9), tmp_path / "model")
    assert layers_of(fast)[first_of_mlp].layout == "feature_major"
    assert layers_of(fast)[first_of_mlp].fused
    assert fast.config.vocab_size == 64
    prompt = torch.randint(1, 64, (2, 4))
    if build is not bert:
        assert torch.equal(fast.generate(prompt, max_new_tokens=4), model.generate(prompt, max_new_tokens=4))
        assert "tied to" in layers_of(fast)["lm_head"].reason or build is llama


def test_sibling_projections_share_one_conversion(monkeypatch):
    from zeroskip._ops import conversion

    example = text(llama, 2, 6)
    fast = zs.accelerate(pruned(llama()), example, goal="memory")
    conversions, convert = [], conversion.to_layout
    monkeypatch.setattr(
        conversion, "to_layout", lambda x, *a, **k: conversions.append(x) or convert(x, *a, **k)
    )
    call(fast, example)
    assert len(conversions) == 2 * 2  # In each block, one for q, k and v, and one for gate and up.
    assert fast.model.layers[0].self_attn.v_proj._shared_input[0]._thread.held is None


def test_hidden_states_and_save_pretrained(tmp_path):
    model, example = pruned(llama()), text(llama, 2, 6)
    fast = zs.accelerate(model, example, goal="memory")
    ours, theirs = (
        call(each, example | {"output_hidden_states": True}).hidden_states for each in (fast, model)
    )
    torch.testing.assert_close(ours, theirs)
    fast.save_pretrained(tmp_path)
    assert_same(transformers.LlamaForCausalLM.from_pretrained(tmp_path), model, example)


def test_pipeline():
    words = {
        word: index
        for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"])
    }
    tokenizer, model = transformers.BertTokenizer(words), pruned(bert())
    fast = zs.accelerate(model, tokenizer("good film", return_tensors="pt"), goal="memory")
    ours, theirs = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer, device="cpu")(
            "good good film"
        )[0]
        for each in (fast, model)
    )
    assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], rel=1e-4)}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_example_that_holds_a_cache_is_left_as_it_was(tmp_path):
    model, ids = pruned(llama()), torch.randint(1, 64, (1, 5))
    cache = call(model, {"input_ids": ids[:, :4]}).past_key_values
    fast = zs.accelerate(model, {"input_ids": ids[:, 4:], "past_key_values": cache})
    assert cache.get_seq_length() == 4
    assert_same(fast, model, {"input_ids": ids})
    zs.save(fast, tmp_path / "model")
    assert not zs.explain(zs.load(tmp_path / "model", llama)).notes


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_transformer_encoder(tmp_path):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)

    model = pruned(build())
    fast = check_round_trip(build, model, torch.randn(2, 5, 32), torch.randn(3, 7, 32), tmp_path / "model")
    assert layers_of(fast)["layers.1.linear1"].fused == ("relu",)
    padding = torch.arange(7) >= torch.tensor([[7], [4], [5]])
    example = {"src": torch.randn(3, 7, 32), "src_key_padding_mask": padding}
    torch.testing.assert_close(call(fast, example)[~padding], call(model, example)[~padding])


@pytest.mark.parametrize("goal", ["speed", "memory"])
def test_multihead_attention_reads_a_weight_that_it_never_calls(goal):
    model, x = pruned(nn.MultiheadAttention(100, 2, batch_first=True)), torch.randn(2, 5, 100)
    fast = zs.accelerate(model, (x, x, x), goal=goal)
    assert layers_of(fast)["out_proj"].packed == (goal == "memory")
    assert "only reads its weight" in layers_of(fast)["out_proj"].reason
    assert_same(fast, model, (x, x, x))
