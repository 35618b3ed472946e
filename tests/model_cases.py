"""Small pruned models, and a way to run one in a chosen layout."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._formats.parameters import pack_layer
from zeroskip._formats.tensor import Choice, Tuning
from zeroskip._graph import acceleration, estimates, timing
from zeroskip._graph.capture import Capture, CapturedForward, shapes_of
from zeroskip._graph.program import Mode
from zeroskip._model.batches import example_arguments, main_output, move
from zeroskip._model.layers import find_layers, tied_weights


def pruned(model, pattern="vector:16", sparsity=0.5, skip=()):
    """In eval mode, with every untied layer masked and norms that are not the identity."""
    ties = tied_weights(model)
    with torch.no_grad():
        for layer in find_layers(model):
            if layer.name not in (*skip, *ties) and not layer.is_depthwise:
                layer.weight.mul_(zs.mask(layer.weight, pattern, sparsity))
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1)
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine and norm.track_running_stats:
                norm.weight.uniform_(0.7, 1.3), norm.running_var.uniform_(0.7, 1.3)
                norm.bias.normal_(0, 0.1), norm.running_mean.normal_(0, 0.1)
    return model.eval()


def call(model, example):
    args, kwargs = example_arguments(example)
    with torch.no_grad():
        return model(*args, **kwargs)


def assert_same(fast, dense, example, tolerance=1e-4):
    """Against the dense model in float64, as a share of the output's size."""
    ours = main_output(call(fast, example))
    wanted = main_output(call(copy.deepcopy(dense).double(), move(example, ours.device, torch.float64)))
    assert ours.shape == wanted.shape
    assert (ours - wanted).abs().max() <= tolerance * wanted.abs().max()


def layers_of(fast):
    return {layer.name: layer for layer in zs.explain(fast).layers}


def check_round_trip(build, model, example, path):
    fast = zs.accelerate(model, example, goal="memory", compile=False)
    zs.save(fast, path)
    loaded = zs.load(path, build)
    for each in (fast, loaded):
        assert type(each) is type(model)
        assert not zs.explain(each).notes
        assert all(layer.packed for layer in zs.explain(each).layers if layer.sparsity > 0.3)
        assert_same(each, model, example)
    assert [layer.fused for layer in zs.explain(loaded).layers] == [
        layer.fused for layer in zs.explain(fast).layers
    ]
    plain = zs.to_dense(loaded)
    assert repr(plain) == repr(model)
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    return loaded


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.Identity()
        if stride > 1:
            self.down = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.down(x)
        return self.relu(y)


class TinyResNet(nn.Module):
    def __init__(self, width=16, stride=2):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.blocks = nn.Sequential(Block(width, width, 1), Block(width, 2 * width, stride))
        self.fc = nn.Linear(2 * width, 10)

    def forward(self, x):
        x = F.adaptive_avg_pool2d(self.blocks(self.stem(x)), 1)
        return self.fc(x.view(x.size(0), -1))


class GatedMlp(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def tiny_resnet(width=16):
    return pruned(TinyResNet(width), skip=("stem.0", "fc"))


def images(batch=2, size=12):
    return torch.randn(batch, 3, size, size)


def tuned_for(model, layout, *examples, layout_above=0, stacks_up_to=0, **mode):
    """A packed and captured copy, as `accelerate` leaves it where `layout` measures fastest everywhere."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in find_layers(model):
        if layer.name not in tied_weights(model):
            weight = layer.weight
            own = None if layout == "channels_last" and weight.ndim == 2 else layout
            tuning = Tuning(weight.device.type, weight.itemsize, (Choice(),), own, layout_above, stacks_up_to)
            pack_layer(layer, store(weight), tuning)
    shapes = [shapes_of(*example_arguments(each)) for each in examples]
    CapturedForward(model, Capture(shapes, Mode(**mode), mode.get("replays", False)))
    return model


def calls_in(fast):
    """The names of what the captured graphs call."""
    graphs = [program.module.graph for program in fast.forward.capture.programs.values()]
    nodes = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
    return [getattr(node.target, "__name__", node.target) for node in nodes]


def dictate_times(monkeypatch, kernels, models=None):
    """Replaces the clock: `kernels(operation, x, weight, epilogue)` and `models(count)` give microseconds."""
    monkeypatch.setattr(timing, "tune", kernels)
    monkeypatch.setattr(timing, "timed", lambda *_, **__: (0.0, True))
    models = models or (lambda count: [2.0, *[1.0] * (count - 2), 3.0])
    for module in (acceleration, estimates):
        monkeypatch.setattr(module, "race", lambda calls, _: models(len(calls)))
