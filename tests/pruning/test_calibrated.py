import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from pruning_models import cnn, has_state, images, is_two_of_four, mlp, state, zero_share
from torch import nn

import zeroskip as zs
from zeroskip._formats.patterns import as_matrix
from zeroskip._pruning import views
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.samples import Sampler
from zeroskip._pruning.stage import Operation, Stage


def pruned(dense, *args, **kwargs):
    model = copy.deepcopy(dense)
    return model, zs.prune(model, *args, **kwargs)


def error(dense, model, batch):
    return zs.compare(dense, model, batch).relative_error


@pytest.mark.parametrize("pattern", ["unstructured", "vector:4", "shuffled:8", "block:4", "2:4", "4:2:8"])
def test_refitting_beats_magnitude_on_new_data_and_keeps_the_pattern(pattern):
    dense, sparsity = cnn(), 0.75 if pattern == "4:2:8" else 0.5
    refitted, _ = pruned(dense, pattern, sparsity, calibration=images(64))
    masked, _ = pruned(dense, pattern, sparsity)
    test = images(64)
    assert error(dense, refitted, test) < 0.7 * error(dense, masked, test)
    weight = refitted[3].conv2.weight
    assert torch.equal(zs.mask((weight != 0).float(), pattern, sparsity), weight != 0)


@pytest.mark.parametrize("method", ["magnitude", "activation"])
def test_quick_methods_move_no_weight_but_restore_batchnorm(method):
    dense, x = cnn(), images(64)
    model, _ = pruned(dense, "unstructured", 0.75, calibration=x, method=method)
    weight = model[2].conv1.weight
    assert zero_share(weight) == 0.75
    assert torch.equal(weight, dense[2].conv1.weight * (weight != 0))
    with torch.no_grad():
        got, wanted = (torch.var_mean(m[2].bn1(m[2].conv1(m[:2](x[:56]))), (0, 2, 3)) for m in (model, dense))
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


def test_activation_scores_drop_the_weights_of_quiet_inputs():
    layer = nn.Linear(8, 4)
    zs.prune(
        layer,
        "unstructured",
        0.5,
        calibration=torch.randn(64, 8) * torch.tensor([1, 1e-6] * 4),
        method="activation",
    )
    assert not layer.weight[:, 1::2].any()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv2d(16, 8, (3, 2), stride=2, groups=2, bias=False),
    ],
)
def test_inputs_that_come_twice_make_up_for_each_other(layer):
    dense = layer()
    x = torch.randn(128, dense.in_channels // 2, 7, 7).repeat_interleave(2, 1)
    model, _ = pruned(dense, "2:4", calibration=x[:96])
    assert is_two_of_four(model.weight)
    assert error(dense, model, x[96:]) < 0.6 * error(dense, pruned(dense, "2:4")[0], x[96:])


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 3)),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from([0, (2, 1), "same", "valid"]),
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_sampled_patches_give_the_convs_outputs(size, stride, dilation, padding):
    x, weight = torch.randn(2, 3, 9, 8), torch.randn(5, 3, *size)
    args = (x, weight, None, 1 if padding == "same" else stride, padding, dilation)
    sampler = Sampler(Operation(F.conv2d, args, {}), x, quota=11, seed=3)
    torch.testing.assert_close(
        sampler.inputs().flatten(1) @ as_matrix(weight).T, sampler.outputs(F.conv2d(*args))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "data", [lambda: images(1), lambda: torch.zeros(4, 3, 8, 8), lambda: images(1).expand(9, -1, -1, -1)]
)
def test_dead_channels_and_singular_data_give_finite_weights(data, dtype):
    model = cnn().to(dtype)
    model[0].bias.data[:8] = -100
    model[2].bn2.weight.data[:] = 0
    zs.prune(model, "shuffled:4", 0.5, calibration=data())
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert zero_share(model[2].conv1.weight.half()) == 0.5


def test_the_report_judges_data_that_took_no_part_in_the_fit():
    dense, batches = cnn(), list(images(32).split(4))
    model, report = pruned(dense, "2:4", calibration=batches)
    assert report.comparison.relative_error == pytest.approx(error(dense, model, batches[4]), rel=1e-3)
    batches[4] = images(4)
    assert has_state(pruned(dense, "2:4", calibration=batches)[0], state(model))


def test_reordering_channels_lets_two_of_four_keep_clustered_inputs():
    dense, x = mlp(12, 32, 32, 32, 6), torch.randn(512, 12)
    dense[4].weight.data[:, 16:] *= 1e-3
    reordered, report = pruned(dense, "2:4", calibration=x, include="0", permute=True)
    in_place, _ = pruned(dense, "2:4", calibration=x, include="0")
    assert all(is_two_of_four(reordered[index].weight) for index in (0, 2, 4))
    assert error(dense, reordered, x) < error(dense, in_place, x)
    assert report.comparison.relative_error == pytest.approx(error(dense, reordered, x[448:]), rel=1e-3)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.spare = (nn.Linear(16, 16) for _ in range(4))
        self.gain = nn.Parameter(torch.rand(16))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, self.spare(x) if self.wiring is not with_idle_layer else x)


def with_idle_layer(m, x):
    return m.c(m.a(x).relu())


@pytest.mark.parametrize(
    ("wiring", "is_free"),
    [
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), True),
        (lambda m, x: m.c(m.a(x).relu() * m.gain) + m.b(x), False),
        (lambda m, x: m.c(m.a(x) + x) + m.b(x), False),
        (lambda m, x: m.c(h := m.a(x).relu()) + m.b(h), False),
        (lambda m, x: (m.c(h := m.a(x).relu()) + m.b(x), h), False),
        (lambda m, x: m.c(m.a(x).cumsum(-1)) + m.b(x), False),
        (lambda m, x: m.c(m.a(x).relu()) + m.b(x) + m.a.bias, False),
        (with_idle_layer, False),
    ],
)
def test_channels_are_reordered_only_where_nothing_else_sees_them(wiring, is_free):
    dense, x = Wired(wiring), torch.randn(64, 16)
    model, report = pruned(dense, "2:4", calibration=x, include="*", permute=True)
    assert (report.layers[2].reason == "input channels reordered") == is_free
    assert report.comparison.relative_error == pytest.approx(error(dense, model, x[56:]), rel=1e-3)


def tiny_language_model(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
        bos_token_id=0, eos_token_id=0, tie_word_embeddings=True, initializer_range=0.3,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_language_models_are_pruned_without_their_padding(name):
    dense, ids = tiny_language_model(name), torch.randint(50, (64, 12))
    attention = torch.arange(12) < torch.randint(4, 13, (64, 1))
    batch = {"input_ids": ids, "attention_mask": attention.long()}
    model, report = pruned(dense, "2:4", calibration=[batch])
    assert [layer.name for layer in report.layers if layer.sparsity != 0.5] == ["lm_head"]
    assert is_two_of_four(
        model.transformer.h[1].mlp.c_proj.weight.T
        if name == "gpt2"
        else model.model.layers[1].mlp.down_proj.weight
    )
    assert report.comparison.predictions == attention[56:].sum()
    assert error(dense, model, batch) < 0.8 * error(dense, pruned(dense, "2:4")[0], batch)
    assert model.config.use_cache
    repadded, _ = pruned(dense, "2:4", calibration=[{**batch, "input_ids": ids * attention}])
    assert error(model, repadded, batch) < 1e-4


def test_the_projections_inside_multihead_attention_are_refitted():
    dense = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(64, 5, 16)
    model, report = pruned(dense, "2:4", calibration=x, include="*")
    rows = [(row.name, row.reason) for row in report.layers[:2]]
    assert rows == [("self_attn.in_proj_weight", ""), ("self_attn.out_proj", "")]
    assert report.comparison.relative_error == pytest.approx(error(dense, model, x[56:]), rel=1e-3)


class Routed(nn.Module):
    """Sends each sample to one of two experts, never to the third, and runs one layer twice."""

    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, *, scale):
        self.hidden = self.twice(self.twice(x))
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (chosen := (self.hidden[:, 0] > 0) == index).any():
                result[chosen] = expert(self.hidden[chosen])
        return scale * result


def test_routed_and_shared_layers_with_a_forward_of_the_users():
    model = Routed()
    batches = [("name", x) for x in 5 * torch.randn(9, 6, 8)]
    report = zs.prune(
        model, "2:4", calibration=iter(batches), include="*", forward=lambda m, b: m(b[1], scale=2)
    )
    assert [layer.sparsity for layer in report.layers] == [0.5] * 4
    assert [layer.reason.split(":")[0] for layer in report.layers] == ["", "", "", "by magnitude"]
    assert not hasattr(model, "hidden")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_layers_that_feed_a_residual_stream_are_found(name):
    stage = Stage(tiny_language_model(name), None, torch.device("cpu"))
    flow = Dataflow(
        stage, {"input_ids": torch.tensor([[1, 2, 3]]), "attention_mask": torch.tensor([[1, 1, 0]])}
    )
    found = [layer.name.rpartition(".")[2] for layer in stage.layers if flow.tail(layer).residual]
    assert found == (["c_proj"] * 4 if name == "gpt2" else ["o_proj", "down_proj"] * 2)


def test_an_experts_tokens_are_known_to_be_routed():
    stage = Stage(Routed(), lambda model, x: model(x, scale=1), torch.device("cpu"))
    flow = Dataflow(stage, 5 * torch.randn(32, 8))
    assert [calls[0].is_routed for calls in flow.calls.values()] == [False, True, True]


def test_only_a_few_layers_activations_are_alive_at_once():
    model, made, most = mlp(*[8] * 20), [], 0

    def count(_module, _inputs, output):
        nonlocal most
        made.append(weakref.ref(output))
        most = max(most, sum(reference() is not None for reference in made))

    for activation in model[1::2]:
        activation.register_forward_hook(count)
    zs.prune(model, "2:4", calibration=[torch.randn(1, 8)], method="activation")
    assert most <= 4


def test_output_channels_that_are_only_summed_make_up_for_each_other():
    """Either row alone loses half its weights, but between them the two can keep every input."""
    dense = nn.Sequential(nn.Conv2d(32, 2, 1, bias=False), nn.Conv2d(2, 1, 1, bias=False))
    nn.init.ones_(dense[1].weight)
    x = torch.randn(64, 32, 8, 8)
    model, _ = pruned(dense, "unstructured", {"0": 0.5}, calibration=x)
    masked, _ = pruned(dense, "unstructured", {"0": 0.5})
    assert error(dense, model, x) < 0.9 * error(dense, masked, x)


def narrowing_cnn():
    """Its third conv sees 4 positions of a 16 x 16 image, and has 144 inputs."""
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 1), nn.AvgPool2d(4)
    return nn.Sequential(*stem, nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 1))


def test_further_views_of_few_images_lower_the_error_on_new_ones():
    dense, x = narrowing_cnn(), torch.randn(264, 3, 16, 16)
    errors = [
        error(dense, pruned(dense, "unstructured", 0.75, calibration=x[:8], augment=augment)[0], x[8:])
        for augment in (True, False)
    ]
    assert errors[0] < 0.95 * errors[1]


@pytest.mark.parametrize(("side", "count", "has_views"), [(16, 8, True), (16, 1600, False), (12, 8, False)])
def test_views_are_added_only_to_images_that_give_too_few_samples(side, count, has_views):
    dense, x = narrowing_cnn(), torch.randn(count, 3, side, side)
    weights = [pruned(dense, "2:4", calibration=x, augment=augment)[0][3].weight for augment in (True, False)]
    assert torch.equal(*weights) != has_views


@pytest.mark.parametrize(("budget", "view_count"), [(False, 3), (True, 1)])
def test_a_budget_on_a_cpu_makes_do_with_one_view(monkeypatch, budget, view_count):
    windows, view = set(), views._view
    monkeypatch.setattr(views, "_view", lambda x, *window: windows.add(window) or view(x, *window))
    pruned(narrowing_cnn(), "unstructured", 0.5, calibration=torch.randn(8, 3, 16, 16), budget=budget)
    assert len(windows) == view_count


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [False, True])
def test_a_model_on_the_cpu_is_pruned_on_the_gpu(budget):
    dense, x = cnn(), images(64)
    there, _ = pruned(dense, "2:4", 0.5, calibration=x, device="cuda", budget=budget)
    here, _ = pruned(dense, "2:4", 0.5, calibration=x, budget=budget)
    assert all(tensor.device.type == "cpu" for tensor in there.state_dict().values())
    assert error(dense, there, x) < 1.5 * error(dense, here, x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_pruned_on_the_gpu(dtype):
    dense, x = cnn().to("cuda", dtype), images(64)
    model, _ = pruned(dense, "shuffled:8", 0.5, calibration=x)
    assert error(dense, model, x) < error(dense, pruned(dense, "shuffled:8", 0.5)[0], x)
