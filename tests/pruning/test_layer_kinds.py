"""Every common kind of layer is pruned with data, saved packed, run and explained."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import zeroskip as zs
from zeroskip._formats.patterns import as_matrix
from zeroskip._model.layers import find_layers
from zeroskip._pruning.samples import Sampler
from zeroskip._pruning.stage import Operation


class Attending(nn.Module):
    def __init__(self, memory=32, is_cross=False):
        super().__init__()
        self.attention, self.is_cross = nn.MultiheadAttention(32, 2, kdim=memory, vdim=memory), is_cross

    def forward(self, x):
        x = x.transpose(0, 1)
        memory = x[1:, :, : self.attention.kdim].flip(0) if self.is_cross else x
        return self.attention(x, memory, memory, need_weights=False)[0].transpose(0, 1)


class Recurrent(nn.Module):
    def __init__(self, rnn, packs=False):
        super().__init__()
        self.rnn, self.packs = rnn, packs

    def forward(self, x):
        if not self.packs:
            return self.rnn(x)[0]
        lengths = torch.arange(len(x)) % 3 + x.shape[1] - 2
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


class Stepping(Recurrent):
    def forward(self, x):
        states = [None]
        for token in x.unbind(1):
            states.append(self.rnn(token, states[-1]))
        return torch.stack(states[1:], 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3, 32, 32) / 6)

    def forward(self, x):
        return sum(F.linear(x, self.w[index]) * x[..., [index]].sigmoid() for index in range(3))


class BatchedExperts(Experts):
    def forward(self, x):
        return torch.bmm(x.flatten(0, 1).expand(3, -1, -1), self.w).sum(0).view(x.shape)


TOKENS, LINE, IMAGE, VIDEO = (12, 32), (32, 12), (32, 5, 4), (32, 3, 3, 2)
KINDS = {
    "conv1d": (lambda: nn.Conv1d(32, 32, 3, 2, 2, 2), LINE),
    "conv3d": (lambda: nn.Conv3d(32, 32, (2, 3, 1), padding=(1, 1, 0)), VIDEO),
    "transposed": (lambda: nn.ConvTranspose2d(32, 48, 3, 2, 1, 1, groups=2), IMAGE),
    "attention": (Attending, TOKENS),
    "cross-attention": (lambda: Attending(is_cross=True), TOKENS),
    "narrow-memory": (lambda: Attending(16, is_cross=True), TOKENS),
    "lstm": (lambda: Recurrent(nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)), TOKENS),
    "gru": (lambda: Recurrent(nn.GRU(32, 16, bias=False), packs=True), TOKENS),
    "projected": (lambda: Recurrent(nn.LSTM(32, 32, proj_size=16, bidirectional=True)), TOKENS),
    "cell": (lambda: Stepping(nn.GRUCell(32, 16)), TOKENS),
    "experts": (Experts, TOKENS),
    "batched-experts": (BatchedExperts, TOKENS),
    "weight-norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3)), LINE),
    "old-weight-norm": (lambda: nn.utils.weight_norm(nn.ConvTranspose1d(32, 32, 4, 2)), LINE),
}
ON_KERNELS = ("conv1d", "attention", "cross-attention", "narrow-memory")

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")


def seeded(build):
    torch.manual_seed(0)
    return build().eval()


def correlated(count, shape):
    """Features of rank 6, for which a refit does far better than magnitudes."""
    mixing = torch.randn(6, 32, generator=torch.Generator().manual_seed(1)) / 2
    rest = [size for size in shape if size != 32]
    return (torch.randn(count, *rest, 6) @ mixing).movedim(-1, 1 + shape.index(32)).contiguous()


def is_two_four(layer):
    return bool((as_matrix(layer.weight).view(-1, 4).count_nonzero(1) == 2).all())


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_kind_from_pruning_to_the_file(kind, tmp_path, no_unpacking):
    build, shape = KINDS[kind]
    dense, model, blind = (seeded(build) for _ in range(3))
    report = zs.prune(model, "2:4", calibration=correlated(96, shape).split(32), include="*")
    zs.prune(blind, "2:4", include="*")
    x = correlated(5, shape)
    assert all(map(is_two_four, [*find_layers(model), *find_layers(blind)]))
    assert (model(x) - dense(x)).norm() < 0.6 * (blind(x) - dense(x)).norm()
    assert [(row.pattern, row.reason) for row in report.layers] == [("2:4", "")] * len(find_layers(model))

    fast = zs.accelerate(model, x, goal="memory", compile=False)
    zs.save(fast, path := tmp_path / "model")
    with safe_open(path, "pt") as file:
        entries = json.loads(file.metadata()["zeroskip.manifest"])["tensors"].values()
    assert [x["packed"]["pattern"] for x in entries if "packed" in x] == ["2:4"] * len(report.layers)
    torch.testing.assert_close(zs.read_checkpoint(path), model.state_dict(), rtol=0, atol=0)
    for each in (fast, zs.load(path, build)):
        torch.testing.assert_close(each(x), model(x))
        torch.testing.assert_close(zs.to_dense(each).state_dict(), model.state_dict(), rtol=0, atol=0)
        rows = zs.explain(each).layers
        assert [(row.name, row.pattern) for row in rows] == [(row.name, "2:4") for row in report.layers]
        assert all(
            row.packed == ("norm" not in kind and kind not in ("lstm", "gru", "projected", "cell"))
            for row in rows
        )
        assert kind in ON_KERNELS or all(row.kernel == "dense" for row in rows)
    fast.load_state_dict(blind.state_dict())
    torch.testing.assert_close(fast(x), blind(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ON_KERNELS)
@torch.no_grad()
def test_conv1d_and_attention_run_on_the_kernels(kind, device, no_unpacking):
    build, shape = KINDS[kind]
    model, x = seeded(build), correlated(4, shape)
    zs.prune(model, "vector:8", 0.75, include="*")
    wanted = copy.deepcopy(model).double()(x.double())
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 1e-2)
    x = x.to(device, dtype)
    fast = zs.accelerate(model.to(device, dtype), x, goal="memory", compile=False)
    assert all(row.kernel not in ("dense", "any") for row in zs.explain(fast).layers)
    with no_unpacking():
        results = [fast(x), type(fast).forward(fast, x), torch.compile(fast, backend="aot_eager")(x)]
    for result in results:
        torch.testing.assert_close(result.cpu().double(), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_schedule_reaches_its_pattern(kind):
    build, shape = KINDS[kind]
    model, x = seeded(build).train(), correlated(4, shape)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with zs.hold_masks(model, schedule=zs.Schedule("2:4", steps=2, include="*")):
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step()
    assert all(map(is_two_four, find_layers(model)))


@pytest.mark.parametrize("seed", range(24))
def test_sampled_windows_give_the_convolution(seed):
    torch.manual_seed(seed)
    axes, is_transposed = 1 + seed % 3, seed % 2
    size, stride, dilation, padding = (torch.randint(1, 4, (axes,)).tolist() for _ in range(4))
    extra = {"output_padding": [each - 1 for each in stride]} if is_transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{axes}d")
    settings = {"stride": stride, "padding": padding, "dilation": dilation, **extra}
    module, x = kind(3, 4, size, bias=False, **settings), torch.randn(2, 3, *[8] * axes)
    function = getattr(F, f"conv{'_transpose' * is_transposed}{axes}d")
    sampler = Sampler(Operation(function, (x, module.weight), settings), x, 50, seed)
    products = sampler.inputs().flatten(1) @ as_matrix(find_layers(module)[0].weight).T
    torch.testing.assert_close(products, sampler.outputs(module(x)))


def test_the_first_and_last_layers_are_of_any_kind():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(8, 8), nn.Linear(8, 8), nn.ConvTranspose1d(8, 8, 1))
    for data in (None, torch.randn(16, 8, 8)):
        report = zs.prune(copy.deepcopy(model), "2:4", calibration=data)
        assert [row.reason for row in report.layers] == ["first layer", "", "", "last layer"]


def tiny_config(name, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return getattr(pytest.importorskip("transformers"), name)(
        vocab_size=64, num_key_value_heads=2, **sizes, **more
    )


def causal_model(config):
    return seeded(lambda: pytest.importorskip("transformers").AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(("config", "more"), [("MixtralConfig", {}), ("GptOssConfig", {"head_dim": 16})])
def test_the_fused_experts_of_transformers(config, more):
    model = causal_model(tiny_config(config, num_local_experts=4, num_experts_per_tok=2, **more))
    report = zs.prune(model, "2:4", calibration=torch.randint(64, (32, 16)).split(8))
    experts = [layer for layer in find_layers(model) if layer.kind == "experts"]
    assert len(experts) == 4
    assert all(map(is_two_four, experts))
    assert not any(row.reason for row in report.layers if "experts" in row.name)
    values = torch.cat([each.flatten() for each in model.parameters()])
    assert report.sparsity == pytest.approx(float((values == 0).double().mean()))
    assert f"{report.sparsity:.1%} of the whole model is zero" in " ".join(str(report).split())


@torch.no_grad()
def test_an_offloaded_model_is_pruned_as_one_in_memory(tmp_path):
    model, ids = causal_model(tiny_config("LlamaConfig")), torch.randint(64, (16, 16))
    model.save_pretrained(tmp_path)
    on_disk = (tmp_path / "model.safetensors").read_bytes()
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.1"], "disk")
    offloaded = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    for each in (model, offloaded):
        zs.prune(each, "2:4", calibration=ids)
    zs.save(offloaded, tmp_path / "pruned")
    fast = zs.accelerate(offloaded, ids, goal="memory")
    for each in (offloaded, fast, zs.load(tmp_path / "pruned", causal_model(model.config))):
        torch.testing.assert_close(each(ids).logits, model(ids).logits)
    for row in zs.explain(fast).layers[:-1]:
        assert "offloads" in row.reason if "layers.1" in row.name else row.packed
    assert (tmp_path / "model.safetensors").read_bytes() == on_disk


@pytest.mark.filterwarnings("ignore:Attempting to save")
def test_a_tied_offloaded_weight_is_pruned_and_saved(tmp_path):
    model = causal_model(tiny_config("LlamaConfig", tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "lm_head"], "disk")
    offloaded = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    for each in (model, offloaded):
        zs.prune(each, "2:4", include="lm_head")
    offloaded.save_pretrained(tmp_path / "pruned")
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path / "pruned").state_dict(), model.state_dict()
    )


def test_subclasses_that_use_or_drop_attention_s_weight(tmp_path):
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return F.scaled_dot_product_attention(
                *F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
            )

    model, x = Own(32, 2), correlated(16, TOKENS)
    del model.out_proj.weight
    assert [row.reason for row in zs.prune(model, "2:4", calibration=x).layers] == [""]
    model.in_proj_weight = None
    zs.save(model, tmp_path / "model")
    assert not find_layers(model)


def test_an_expert_s_tokens_are_no_weight():
    model = Experts()
    model.prompt_tokens = nn.Parameter(torch.ones(3, 4, 32))
    assert [layer.name for layer in find_layers(model)] == ["w"]


def test_a_batch_is_not_cut_through_its_mask():
    batch = {"src": torch.randn(12, 4, 8), "src_mask": torch.zeros(12, 12)}
    assert zs.prune(nn.TransformerEncoderLayer(8, 2, 8), "2:4", calibration=batch).sparsity > 0.1


def test_both_copies_of_a_head_that_peft_trains_stay_dense():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["1"], modules_to_save=["2"])
    model = peft.get_peft_model(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), config)
    assert [row.name for row in zs.prune(model, "2:4").layers if row.sparsity == 0.5] == [
        "base_model.model.1.base_layer"
    ]


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_model_with_a_scripted_part_is_saved(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.trace(nn.Linear(8, 8), torch.ones(8)))
    zs.save(model, tmp_path / "model")
    torch.testing.assert_close(zs.read_checkpoint(tmp_path / "model"), model.state_dict())
