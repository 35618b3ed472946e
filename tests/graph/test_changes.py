"""An accelerated model does what its Python says, whatever that is and however it is changed."""

import copy
import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from model_cases import calls_in, pruned, tuned_for
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import zeroskip as zs
from zeroskip._ops.batch_norm import norm_terms
from zeroskip._runtime.dynamo import MOST_TRACES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def aliased(m, x, y, mask):
    h = alias = m.a(x).relu()
    h += y
    return m.b(h) + alias


def changed_view(m, x, y, mask):
    h = m.b(x)
    h[:, :3].mul_(2)
    return m.c(h)


def changed_between(m, x, y, mask):
    h = m.a(x)
    x.mul_(0.5)
    return (h + m.b(x)).relu_()


def stored(m, x, y, mask):
    m.features["last"] = h = m.c(x).relu()
    m.seen.append(x.shape[0])
    return m.a(h)


def broken(m, x, y, mask):
    return m.b(x).relu() if x.sum() > y.sum() else m.bn(m.a(y))


CONSTRUCTS = [
    aliased,
    changed_view,
    changed_between,
    stored,
    broken,
    lambda m, x, y, mask: m.act(m.bn(m.a(x)) + y),
    lambda m, x, y, mask: F.relu(m.bn(m.b(x)), inplace=True),
    lambda m, x, y, mask: m.c(x) * mask if isinstance(mask, torch.Tensor) else m.c(y),
    lambda m, x, y, mask: m.a(x) if mask is None or mask.dtype is torch.bool else -m.a(x),
    lambda m, x, y, mask: m.b(x) * m.gain + m.drop(y),
    lambda m, x, y, mask: m.c(x) + m.count.add_(1),
    lambda m, x, y, mask: m.bn(y * x.sigmoid()),
    lambda m, x, y, mask: F.max_pool2d(m.a(x), 3, 1, 1),
    lambda m, x, y, mask: torch.cat([m.b(x), y], 1)[:, 8:24].contiguous(),
    lambda m, x, y, mask: x.view(x.size(0), -1).flip(1).view(-1, 16, 8, 8),
    lambda m, x, y, mask: m.fc(F.gelu(m.fc(x))) + y,
    lambda m, x, y, mask: m.a(x @ m.fc.weight.T) * m.b(y).mean((2, 3), keepdim=True),
    lambda m, x, y, mask: x if torch.is_grad_enabled() else m.c(x),
]


def doubled(module, args, output):
    return 2 * output


def load_negated(m):
    m.load_state_dict({"b.weight": -m.state_dict()["b.weight"]}, strict=False)


CHANGES = [
    lambda m: m.bn.running_var.mul_(3),
    lambda m: m.bn.running_mean.data.add_(1),
    lambda m: setattr(m.bn.weight, "data", -m.bn.weight.data),
    lambda m: setattr(m.bn, "eps", 0.5),
    lambda m: m.a.bias.data.add_(1),
    lambda m: setattr(m.b, "bias", None),
    lambda m: m.state_dict()["a.weight"][:4].mul_(3),
    lambda m: m.state_dict()["bn.bias"].add_(1),
    load_negated,
    lambda m: setattr(m.c, "weight", nn.Parameter(m.c.weight.to_dense().flip(0), requires_grad=False)),
    lambda m: setattr(m, "gain", 3.0),
    lambda m: m.drop.train(),
    lambda m: m.bn.train(),
    lambda m: setattr(m, "act", nn.Tanh()),
    lambda m: setattr(m.act, "forward", torch.sigmoid),
    lambda m: setattr(m.a, "padding_mode", "reflect"),
    lambda m: m.bn.register_forward_hook(doubled),
    lambda m: m.a.register_forward_pre_hook(lambda _, args: args[0].flip(2)),
    lambda m: m.b.register_forward_hook(lambda _, args, y: m.seen.append(y.is_contiguous())),
    lambda m: m.to(memory_format=torch.channels_last) if 14 not in dict(m.program) else None,
]


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.bn, self.act, self.drop, self.fc = (
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Dropout(1.0),
            nn.Linear(8, 8),
        )
        self.register_buffer("count", torch.zeros(()))
        self.program, self.gain, self.features, self.seen = program, 1.0, OrderedDict(), []

    def forward(self, x, mask=None):
        values = [x, x, x]
        for construct, back in self.program:
            values.append(CONSTRUCTS[construct](self, values[-1], values[-back], mask))
        return values[-1], values[-2]


def assert_alike(fast, model, device, mask=None, mode=torch.no_grad):
    """The outputs, the input afterwards, and all the state that a call may change."""
    x, results = torch.randn(2, 16, 8, 8, device=device), []
    for each in (fast, model):
        with mode():
            outputs = each(given := x.clone(), mask)
        sharing = [output.data_ptr() == given.data_ptr() for output in outputs]
        results.append((outputs, given, sharing, dict(each.named_buffers()), each.features, each.seen))
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4, check_stride=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_random_models_follow_random_changes(seed, device):
    choose = random.Random(seed)
    constructs = [seed % len(CONSTRUCTS), 5, *choose.sample(range(len(CONSTRUCTS)), 3)]
    program = [(construct, choose.randint(1, 3)) for construct in choose.sample(constructs, 5)]
    torch.manual_seed(seed)
    model = pruned(Net(program), "vector:4").to(device).requires_grad_(False)
    layout, mask = choose.choice(["feature_major", "channels_last", None]), torch.rand(8, device=device)
    fast = tuned_for(model, layout, replays=device == "cuda")
    repeats = range(3)  # The third call is the first that is replayed, and that skips the guards.
    for change in (lambda m: None, CHANGES[seed], choose.choice(CHANGES)):
        change(fast), change(model)
        for _ in repeats:
            assert_alike(fast, model, device)
    assert_alike(
        fast,
        model,
        device,
        choose.choice([mask, mask > 0.5]),
        choose.choice([torch.enable_grad, torch.inference_mode]),
    )
    assert "layer" in calls_in(fast)


@pytest.mark.parametrize("device", DEVICES)
def test_the_public_calls_and_a_file(device, tmp_path):
    """The stand-in for the saved example takes other branches than the example did."""
    program = [(construct, 2) for construct in (7, 5, 3, 10, 2, 4)]
    model = pruned(Net(program), "vector:4").to(device).requires_grad_(False)
    x, mask = torch.rand(2, 16, 8, 8, device=device), torch.ones(8, device=device)
    fast = zs.accelerate(model, (x, mask), goal="memory", cuda_graph=True, compile=False)
    zs.save(fast, tmp_path / "model")
    loaded = zs.load(tmp_path / "model", lambda: Net(program), device=device)
    for each in (fast, loaded):
        twin = copy.deepcopy(model)
        for given in (mask, mask, mask.cumsum(0), None):
            assert_alike(each, twin, device, given)


def test_global_hooks_and_patched_classes(monkeypatch):
    model = pruned(Net([(5, 1), (6, 1)])).requires_grad_(False)
    fast = tuned_for(model, "feature_major")
    assert_alike(fast, model, "cpu")
    with register_module_forward_hook(lambda m, _, y: 2 * y if isinstance(m, nn.BatchNorm2d) else None):
        assert_alike(fast, model, "cpu")
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_alike(fast, model, "cpu")
    monkeypatch.setattr(
        nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: F.conv2d(x, weight, padding=1)
    )
    assert_alike(fast, model, "cpu")


class Negated(nn.ReLU):
    def forward(self, x):
        return -x


class Gated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.ReLU())
        self.gains, self.axes, self.flips = nn.Parameter(torch.rand(4), False), [0], (0,)

    def forward(self, x):
        return super().forward(x).flip(self.axes).flip(self.flips) * len(self.gains)


def test_changes_are_noticed_while_the_guards_are_skipped():
    model, x = pruned(Gated(), "2:4").requires_grad_(False), torch.randn(3, 8)
    fast = tuned_for(model, None, x)
    for change in (
        lambda m: setattr(m.gains, "data", m.gains.data[:2]),
        lambda m: setattr(m[1], "__class__", Negated),
        lambda m: m[0]._forward_hooks.update({-1: doubled}),
        lambda m: m.axes.append(1),
        lambda m: setattr(m, "flips", (1,)),
        lambda m: m.append(nn.Tanh()),
        lambda m: m[0]._forward_hooks.clear(),
        lambda m: m.double(),
    ):
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))
        assert fast.forward._watch.token(fast) is fast.forward._watch.token(fast) is not None
        change(fast), change(model)
    torch.testing.assert_close(fast(x.double()), model(x.double()))


def test_a_method_replaced_on_a_class_that_is_no_module():
    class Post:
        def apply(self, y):
            return 2 * y

    class Posted(nn.Sequential):
        def forward(self, x):
            return self.post.apply(super().forward(x))

    model, x = pruned(Posted(nn.Linear(32, 32), nn.ReLU())), torch.randn(3, 32)
    model.post = Post()
    fast = tuned_for(model, None)
    fast(x)
    Post.apply = lambda self, y: 3 * y
    torch.testing.assert_close(fast(x), model(x))


def test_a_parameter_that_is_cast_behind_an_integer_input():
    model = pruned(nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.ReLU()))
    fast, ids = tuned_for(model, None), torch.arange(8)
    fast(ids)
    torch.testing.assert_close(fast.double()(ids), model.double()(ids))


def test_inputs_that_share_memory():
    class Changes(Net):
        def forward(self, x, other):
            h = self.a(other)
            x.add_(1)
            return h + self.b(other)

    model, x = pruned(Changes([])), torch.randn(2, 2, 16, 8, 8)
    fast = tuned_for(model, "feature_major")
    for second in (1, 0):
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close(fast(ours[0], ours[second]), model(theirs[0], theirs[second]))


def test_past_its_limit_of_traces_it_runs_unfused(caplog):
    model = pruned(nn.Sequential(nn.Linear(32, 32), nn.LeakyReLU()))
    fast, x = tuned_for(model, None), torch.randn(3, 32)
    for slope in range(MOST_TRACES + 2):
        fast[1].negative_slope = model[1].negative_slope = slope / 2
        torch.testing.assert_close(fast(x), model(x))
    assert len(fast.forward.capture.programs) == MOST_TRACES
    assert "keeps changing" in caplog.text


def test_an_error_is_the_models_own():
    fast = tuned_for(pruned(Net([(len(CONSTRUCTS), 1)])), None)
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.randn(2, 16, 8, 8))


def test_the_terms_of_a_norm_follow_its_vectors_wherever_they_lie():
    memory = torch.rand(3, 16) + 0.5
    mean, variance, weight = memory[0, :8].detach(), memory[1, ::2], memory[2, :1].expand(8)
    changes = [
        lambda: None,
        lambda: memory[1, 14].add_(1),
        lambda: memory[2, 0].neg_(),
        lambda: setattr(mean, "data", memory[0, ::2]),
        lambda: setattr(mean, "data", torch.rand(8)),
        lambda: setattr(mean, "data", mean.data.view(torch.float16)[:8].zero_()),
    ]
    for change in changes:
        change()
        scale, shift = norm_terms([mean, variance, weight, None, None], [0.1])
        torch.testing.assert_close(scale, weight / (variance + 0.1).sqrt())
        torch.testing.assert_close(shift, -mean * scale)
