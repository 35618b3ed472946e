"""Quantized models through `accelerate` on a GPU, against their own rounded arithmetic in plain PyTorch."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from model_cases import GatedMlp, TinyResNet, call, dictate_times, layers_of, pruned
from torch import nn

import zeroskip as zs
from zeroskip._runtime import gpu, launch, nvrtc

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


class Pools(nn.Module):
    """Max and average pools, a grouped conv and a concatenation between eight-bit layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.first = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.grouped, self.last = nn.Conv2d(64, 128, 3, padding=1, groups=2), nn.Conv2d(192, 64, 1)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = F.max_pool2d(self.first(self.stem(x).relu()).relu(), 3, 2, 1)
        x = F.avg_pool2d(torch.cat([x, F.silu(self.grouped(x))], 1), 2)
        return self.head(self.last(x).amax((2, 3)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(
            128, 4, 256, activation="gelu", batch_first=True, norm_first=True
        )
        self.mlp, self.head = GatedMlp(128), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.mlp(self.encoder(x)))


MODELS = {
    "resnet": (lambda: TinyResNet(64), (3, 20, 20)),
    "pools": (Pools, (3, 16, 16)),
    "transformer": (Transformer, (19, 128)),
}


@pytest.fixture(autouse=True)
def _own_kernels_win(monkeypatch):
    """Only the kernels that run are compiled, where tuning would compile every candidate."""
    monkeypatch.setattr(nvrtc, "precompile", lambda variants, architecture: None)
    dictate_times(monkeypatch, lambda operation, *_: 1.0 + (operation.kernel in ("dense", "cusparselt")))


class Quantized:
    def __init__(self, name, pattern, precision, dtype=HALF, calibrated=True, **options):
        (build, self.shape), self.dtype = MODELS[name], dtype
        model = build().eval()
        if pattern is not None:
            pruned(model, pattern, None if pattern == "2:4" else 0.5, skip=("stem", "stem.0", "fc", "head"))
        self.model = model.to(DEVICE, dtype)
        self.unrounded = copy.deepcopy(self.model).float()
        zs.quantize(
            self.model, precision, calibration=[self.input(16), self.input(16)] if calibrated else None
        )
        self.fast = zs.accelerate(self.model, self.input(16), **{"compile": False} | options)
        assert precision in {getattr(each, "precision", None) for each in self.fast.parameters()}

    def input(self, batch):
        return torch.randn(batch, *self.shape, device=DEVICE).to(self.dtype)

    def check(self, x, output=None):
        """Roundings that flip may cost as much as quantizing did, beside the dtype's own error."""
        ours = call(self.fast, x) if output is None else output
        wanted = call(copy.deepcopy(self.model).float(), x.float())
        noise = (call(self.unrounded, x.float()) - wanted).nan_to_num().norm()
        size = wanted.nan_to_num().norm()
        assert ours.dtype == self.dtype
        assert torch.equal(ours.isnan(), wanted.isnan())
        allowed = 1.5 * min(noise, 0.05 * size) + 4 * torch.finfo(self.dtype).eps * size
        assert (ours - wanted).nan_to_num().norm() <= allowed

    def check_any_batch(self):
        for batch in (16, 1, 3):
            self.check(self.input(batch))

    def check_nan_and_saturation(self):
        x = self.input(16)
        x[1].view(-1)[77], x[2] = torch.nan, 30 * x[2]
        ours = call(self.fast, x)
        assert ours.isnan().flatten(1).any(1).tolist() == [False, True, *[False] * 14]
        self.check(x[2:3], ours[2:3])
        self.check(x[3:], ours[3:])


@pytest.mark.parametrize(
    ("name", "pattern", "precision", "dtype", "calibrated"),
    [
        ("resnet", "2:4", "int8", HALF, True),
        ("resnet", "shuffled:64", "int8", HALF, True),
        ("resnet", "unstructured", "fp8", FLOAT, False),
        ("pools", "2:4", "int8", HALF, True),
        ("transformer", "2:4", "fp8", HALF, True),
        ("transformer", None, "int8", BFLOAT, True),
    ],
)
def test_any_batch_nan_and_saturation(name, pattern, precision, dtype, calibrated):
    quantized = Quantized(name, pattern, precision, dtype, calibrated, goal="memory" if pattern else "speed")
    quantized.check_any_batch()
    quantized.check_nan_and_saturation()


@pytest.mark.parametrize(("name", "compile"), [("resnet", False), ("transformer", True)])
def test_its_own_graph_replays_and_forgets_a_nan(name, compile):
    quantized = Quantized(name, "2:4", "int8", cuda_graph=True, compile=compile)
    assert zs.explain(quantized.fast).cuda_graph
    for _ in range(2):
        quantized.check_nan_and_saturation()
        quantized.check_any_batch()


def test_the_user_can_capture_it_and_call_it_on_two_streams():
    quantized, graph = Quantized("resnet", "2:4", "int8", cuda_graph=False), torch.cuda.CUDAGraph()
    inputs, outputs = [quantized.input(16) for _ in range(2)], []
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs.append(call(quantized.fast, x))
    with torch.cuda.graph(graph):
        y = call(quantized.fast, inputs[0])
    quantized.check(inputs[0], outputs[0])
    inputs[0].copy_(inputs[1])
    graph.replay()
    assert torch.equal(y, outputs[1])


@pytest.fixture
def as_ampere(monkeypatch):
    """This GPU stands in for one without wgmma or fp8. The library itself reads the variable only once."""

    def forget():
        gpu.gpu_of.cache_clear()
        launch._load.cache_clear()
        for name, module in list(sys.modules.items()):
            if name.startswith(("zeroskip._kernels.", "zeroskip._ops.")) and not name.endswith(".library"):
                for each in vars(module).values():
                    if getattr(each, "__module__", None) == name and hasattr(each, "cache_clear"):
                        each.cache_clear()

    monkeypatch.setenv(gpu.STAND_IN_VARIABLE, "sm_86")
    forget()
    yield
    forget()


@pytest.mark.usefixtures("as_ampere")
@pytest.mark.parametrize(
    ("name", "pattern", "precision"),
    [
        ("resnet", "2:4", "int8"),
        ("pools", "2:4", "fp8"),
        ("transformer", "shuffled:64", "int8"),
    ],
)
def test_on_an_older_gpu(name, pattern, precision):
    quantized = Quantized(name, pattern, precision, goal="memory")
    if precision == "fp8":
        assert {each.kernel for each in layers_of(quantized.fast).values() if each.precision} == {"dense"}
    quantized.check_any_batch()
    quantized.check_nan_and_saturation()
