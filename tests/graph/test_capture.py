"""Awkward code, run fused and in other layouts, still gives the dense model's results."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from model_cases import assert_same, call, calls_in, layers_of, pruned, tuned_for
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import parametrizations, prune

import zeroskip as zs


class Convs(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.bn, self.offset = nn.BatchNorm2d(16), nn.Parameter(torch.randn(1, 16, 6, 6))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def maps(batch):
    return torch.randn(batch, 16, 6, 6)


def aliased_add(m, x):
    y = kept = m.a(x)
    y += m.b(x)
    return m.c(kept)


def changed_slice(m, x):
    y = m.a(x)
    y[:, :3].mul_(2)
    return m.b(y)


def changed_input(m, x):
    y = m.a(x)
    return m.b(y) + y.relu_()


def read_after_change(m, x):
    y = m.a(x)
    y.clamp_(min=0.1)
    return m.b(y)


def growing(m, x):
    maps, total = [m.a(x)], 0
    for layer in (m.b, m.c, m.b):
        joined = torch.cat(maps, 1)
        maps.append(layer(maps[-1]))
        total = total + (joined.relu_() if layer is m.c else joined).mean((2, 3)).sum(1)
    return total + torch.cat(maps, 1).mean((2, 3)).sum(1)


def changed_while_growing(m, x):
    a, b = m.a(x), m.b(x)
    c = m.c(x) * torch.cat([a, b], 1).mean((2, 3)).sum()
    a.clamp_(min=0)
    return torch.cat([a, b, c], 1).mean((2, 3))


def changed_by_an_op(m, x):
    torch.ops.aten.mul_.Tensor(y := m.a(x), x)
    return m.b(y)


def stores(m, x):
    m.last = m.a(x)
    return m.b(m.last.relu())


BODIES = {
    "isinstance": lambda m, x: m.b(m.a(x).relu() if isinstance(x, torch.Tensor) else m.a(x)),
    "branch": lambda m, x: m.b(m.a(x)) if x.shape[0] > 1 else m.c(x),
    "view": lambda m, x: (y := m.a(x).relu()).view(x.shape[0], -1) + m.b(y).view(x.shape[0], -1),
    "broadcast residual": lambda m, x: m.b(F.relu(m.a(x) + m.offset)),
    "doubled": lambda m, x: m.b((y := m.a(x)) + y),
    "scaled add": lambda m, x: m.b(torch.add(m.a(x), x, alpha=2)),
    "shared layer": lambda m, x: m.a(F.gelu(m.bn(m.a(x)), approximate="tanh")),
    "shared norm": lambda m, x: m.bn(m.b(m.bn(m.a(x)))),
    "gate": lambda m, x: m.c((y := m.a(x)) * m.b(y.mean((2, 3), keepdim=True)).sigmoid()),
    "pools": lambda m, x: m.c(F.avg_pool2d(m.b(F.max_pool2d(m.a(x), 3, 2, ceil_mode=True)), 2, 1)),
    "cat": lambda m, x: F.adaptive_avg_pool2d(torch.cat([m.b(y := m.a(x)), x, y], 1), 1).view(-1, 48),
    "keyword": lambda m, x: m.b(input=torch.relu(input=m.a(input=x))),
    "constant": lambda m, x: m.b(m.a(x) + torch.ones(16, 1, 1)),
    **{
        body.__name__: body
        for body in (aliased_add, changed_slice, changed_input, read_after_change, growing, stores)
    },
    "changed while growing": changed_while_growing,
    "changed by an op": changed_by_an_op,
}


@pytest.mark.parametrize("name", BODIES)
def test_awkward_code(name):
    model, x = pruned(Convs(BODIES[name])), maps(2)
    fast = tuned_for(model, "feature_major")
    assert_same(fast, model, x)
    assert "layer" in calls_in(fast)


def test_one_graph_serves_every_other_batch():
    model = pruned(Convs(lambda m, x: growing(m, m.bn(m.c(x)).relu() + x)))
    fast = tuned_for(model, "feature_major")
    for batch in (2, 3, 8, 5, 1):
        assert_same(fast, model, maps(batch))
    assert len(fast.forward.capture.programs) == 3  # For the first batch, for any other, and for one sample.


@pytest.mark.parametrize("layout", ["feature_major", "channels_last"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_the_dense_models_strides(layout, memory_format):
    model = pruned(Convs(lambda m, x: {"early": (y := m.a(x)), "late": [m.b(y)]}))
    x = maps(2).to(memory_format=memory_format)
    fast = tuned_for(model, layout)
    torch.testing.assert_close(call(fast, x), call(model, x), check_stride=True)


def test_what_the_code_stores_is_still_stored():
    fast = zs.accelerate(pruned(Convs(stores)), maps(2), goal="memory")
    assert not hasattr(fast, "last")
    fast(maps(3))
    assert fast.last.shape == (3, 16, 6, 6)


def test_a_model_that_counts_its_calls_is_not_advanced():
    model = pruned(Convs(lambda m, x: m.a(x) * m.calls.add_(1)))
    model.register_buffer("calls", torch.zeros(()))
    fast = zs.accelerate(model, maps(2), goal="memory")
    assert fast.calls == model.calls == 0


def test_other_arguments_than_the_examples():
    class Optional(Convs):
        def forward(self, x, mask=None, twice=False):
            y = self.b(self.a(x).relu()) * (2 if twice else 1)
            return y if mask is None else y * mask

    model = pruned(Optional(None))
    fast = zs.accelerate(model, {"x": maps(2), "twice": False}, goal="memory")
    assert layers_of(fast)["a"].fused == ("relu",)
    for example in (maps(2), {"x": maps(2), "twice": True}, (maps(2), maps(2)), maps(1)[0]):
        assert_same(fast, model, example)


def test_hooks_are_kept():
    model = pruned(Convs(lambda m, x: m.c(m.b(m.bn(m.a(x))).relu())))
    model.bn.register_forward_hook(lambda _, __, y: y.view(-1).view_as(y) * 2)
    model.b.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    fast = zs.accelerate(model, maps(2), goal="memory")
    assert layers_of(fast)["b"].packed
    assert_same(fast, model, maps(3))


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 4, "padding": "same"},
        {"kernel_size": (3, 5), "padding": "same", "dilation": 2},
        {"kernel_size": 3, "padding": "valid", "stride": (2, 1)},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": (2, 0), "groups": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_kind_of_padding(settings):
    model = pruned(nn.Sequential(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 32, **settings), nn.ReLU()))
    fast = zs.accelerate(model, maps(2), goal="memory")
    assert layers_of(fast)["1"].fused == (() if settings["kernel_size"] == 4 else ("relu",))
    assert_same(fast, model, maps(2))


def test_layers_that_must_stay_as_they_are_say_why():
    class Standardized(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight - self.weight.mean())

    model = pruned(nn.Sequential(Standardized(32, 32), *(nn.Linear(32, 32) for _ in range(4))))
    parametrizations.weight_norm(model[1], dim=None)
    model[3].weight = model[2].weight
    fast = zs.accelerate(model, torch.randn(3, 32), goal="memory")
    for layer, cause in zip(zs.explain(fast).layers, ["as it is", "computed", "tied", "tied"], strict=False):
        assert cause in layer.reason
        assert layer.packed == (layer.name == "0")
    assert fast[2].weight is fast[3].weight
    assert_same(fast, model, torch.randn(2, 32))


def test_live_masks():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    prune.l1_unstructured(model[0], "weight", 0.8)
    sparsifier = WeightNormSparsifier(0.75, (1, 4))
    sparsifier.prepare(model, [{"tensor_fqn": "1.weight"}])
    sparsifier.step()
    fast, x = zs.accelerate(model, torch.randn(3, 32), goal="memory"), torch.randn(3, 32)
    assert [layer.packed for layer in zs.explain(fast).layers] == [True, True]
    torch.testing.assert_close(fast(x), call(model, x))
    assert hasattr(model[0], "weight_mask")


def test_norms_without_statistics_or_parameters_and_after_a_linear():
    model = nn.Sequential(
        *(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16, track_running_stats=False)),
        *(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16, affine=False), nn.Flatten(2)),
        *(nn.Linear(36, 16), nn.BatchNorm1d(16), nn.Flatten(), nn.Linear(256, 16), nn.BatchNorm1d(16)),
    )
    fast = zs.accelerate(pruned(model), maps(2), goal="memory")
    assert [layer.fused for layer in zs.explain(fast).layers] == [(), ("batch_norm",), (), ("batch_norm",)]
    assert_same(fast, model, maps(2))


def test_a_small_norm_scale_does_not_underflow_half_precision():
    model = pruned(nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16, eps=0.1)))
    with torch.no_grad():
        (
            model[0].weight.mul_(1e-3),
            model[1].weight.fill_(1e-4),
            model[1].bias.zero_(),
            model[1].running_mean.zero_(),
        )
    x = (maps(2) * 1e4).half()
    assert_same(zs.accelerate(copy.deepcopy(model).half(), x, goal="memory"), model, x, 5e-3)


def test_code_that_cannot_be_captured_runs_packed():
    other, x, results = nn.Sequential(nn.Linear(4, 4)), torch.ones(4), []

    def body(m, y):
        for layer in (m.a, m.b):
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(other, x).result())
            y = layer(y).relu()
        return y

    model = pruned(Convs(body))
    fast = zs.accelerate(model, maps(2), goal="memory")
    assert layers_of(fast)["b"].microseconds > 0
    assert_same(fast, model, maps(2))
    assert all(torch.equal(result, other(x)) for result in results)


def test_a_block_that_turns_autocast_off_still_does():
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.a(x).relu()

    fast = zs.accelerate(pruned(Convs(body)), maps(2), goal="memory")
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(maps(2)).dtype == torch.float32


def test_an_adaptive_pool_to_the_same_size_is_only_a_copy():
    class Pools(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(16, 16, 1)

        def forward(self, x):
            y = self.conv(x)
            return F.adaptive_avg_pool2d(y, 6).mul_(2) + y.sum()

    model = pruned(Pools())
    fast = tuned_for(model, None)
    assert_same(fast, model, torch.randn(2, 16, 6, 6))
    assert "adaptive_avg_pool2d" not in calls_in(fast)
    for size in (9, 12, 6):
        assert_same(fast, model, torch.randn(3, 16, size, size))
