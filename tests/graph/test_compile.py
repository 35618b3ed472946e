import pytest
import torch
import torch.nn.functional as F
from model_cases import GatedMlp, assert_same, call, images, pruned, tiny_resnet, tuned_for
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import zeroskip as zs


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def packed(*shape):
    weight = torch.randn(shape)
    return zs.pack(weight * zs.mask(weight, "vector:16", 0.5))


def test_a_cnn_compiles_once_for_every_batch():
    model, counter = tiny_resnet(), CompileCounterWithBackend("aot_eager")
    fast = tuned_for(model, "feature_major")
    fast = torch.compile(fast, fullgraph=True, dynamic=True, backend=counter)
    frames = []
    for batch in (2, 4, 5):
        assert_same(fast, model, images(batch))
        frames.append(counter.frame_count)
    assert len(set(frames)) == 1
    called = [str(node.target) for node in counter.graphs[-1].graph.nodes]
    assert sum("fused_layer" in name for name in called) == 7
    assert not any("batch_norm" in name or "relu" in name for name in called)


# Inductor takes half a minute to start on a CPU.
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_an_mlp_with_any_number_of_tokens(device, backend):
    model = pruned(GatedMlp()).to(device)
    fast = zs.accelerate(model, torch.randn(2, 9, 32, device=device), goal="memory")
    fast = torch.compile(fast, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((2, 9, 32), (3, 8, 32), (5, 7, 32)):
        assert_same(fast, model, torch.randn(shape, device=device))


def test_equal_models_do_not_share_weights():
    for _ in range(2):
        model = pruned(GatedMlp())
        fast = tuned_for(model, None)
        assert_same(torch.compile(fast, fullgraph=True, backend="eager"), model, torch.randn(9, 32))


def test_it_follows_new_weights_and_modules():
    model, x = tiny_resnet(), images()
    fast = tuned_for(tiny_resnet(), "channels_last")
    traced = torch.compile(fast, fullgraph=True, backend="eager")
    call(traced, x)
    fast.load_state_dict(model.state_dict())
    assert_same(traced, model, x)
    fast.stem[2] = model.stem[2] = nn.Tanh()
    assert_same(traced, model, x)


def test_autocast_and_a_weight_that_is_read():
    class Reads(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype)) + F.linear(x, self[1].weight)

    model, x = pruned(Reads(nn.Linear(32, 32), nn.Linear(32, 32))), torch.randn(4, 32)
    fast = torch.compile(zs.accelerate(model, x, goal="memory"), fullgraph=True, backend="aot_eager")
    assert_same(fast, model, x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(call(fast, x), call(model, x), rtol=0.03, atol=0.03)


def test_the_public_calls():
    matrix, filters = packed(32, 16), packed(16, 8, 3, 3)

    def both(x):
        y = zs.conv2d(x, filters, padding=1, activation="relu", max_pool=2, layout="channels_last")
        return zs.linear(y.permute(0, 2, 3, 1), matrix, activation="gelu", layout="feature_major")

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(2, 8, 6, 6), torch.randn(3, 8, 10, 4)):
        torch.testing.assert_close(compiled(x), both(x), check_stride=True)


def test_a_backward_pass_raises_only_when_it_runs():
    weight, x = packed(32, 16), torch.randn(4, 16, requires_grad=True)
    y = torch.compile(lambda x: zs.linear(x, weight), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y, x @ weight.to_dense().T)
    with pytest.raises(zs.ZeroskipError, match="no backward pass"):
        y.sum().backward()


def test_opcheck():
    weight, x, vectors = packed(32, 16), torch.randn(2, 9, 16), [*torch.rand(3, 8), None, None]
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x: zs.linear(x, weight), tracing_mode="fake", _allow_non_fake_inputs=True
    )(x).graph
    (settings,) = (node.args[-1] for node in graph.nodes if node.target is torch.ops.zeroskip.layer.default)
    parts = [weight.stored.parts[name].clone() for name in weight.stored.part_names]
    checks = [
        torch.library.opcheck(
            torch.ops.zeroskip.layer.default, (x, None, torch.randn(32), None, parts, settings)
        ),
        torch.library.opcheck(torch.ops.zeroskip.convert.default, (x, "feature_major", True)),
        torch.library.opcheck(torch.ops.zeroskip.norm_terms.default, (vectors, [0.1])),
    ]
    assert {result for each in checks for result in each.values()} == {"SUCCESS"}
    for sign in (1, -1):  # The op keeps what it derives from the parts, and must notice that they changed.
        y = torch.ops.zeroskip.layer(x, None, None, None, parts, settings)
        torch.testing.assert_close(y, sign * F.linear(x, weight.to_dense()))
        parts[-1].neg_()


class Gate(nn.Module):
    """Most of its time lies between its layers."""

    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        y = self.norm(self.a(x))
        return self.b(((y.sigmoid() * y + x) * self.calls.add_(1)).abs() + 1)


def test_inductor_compiles_the_rest_once_and_reads_every_tensor_anew():
    model, x = pruned(Gate(), skip=["b"]), torch.randn(2, 16, 160, 160)
    fast = tuned_for(model, "channels_last", x, compiles=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
        for each in (fast, model):
            each.norm.running_var.data.mul_(4), each.b.bias.data.add_(1)
    assert fast.calls == 2
    assert fast.forward.capture.is_compiled
    assert len(fast.forward.capture.programs) == 1


@pytest.mark.parametrize("compile", [False, True])
def test_without_a_compiler_it_runs_packed_and_fused(monkeypatch, compile):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr("zeroskip._graph.program.compile_with_inductor", missing)
    model, x = pruned(Gate()), torch.randn(2, 16, 160, 160)
    fast = zs.accelerate(model, x, goal="memory", compile=compile)
    report = zs.explain(fast)
    assert (report.compiled, report.layers[0].packed, report.layers[0].fused) == (
        False,
        True,
        ("batch_norm",),
    )
    assert ("No working C++ compiler" in str(report.notes)) == compile
    torch.testing.assert_close(call(fast, x), call(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs():
    model, x = pruned(GatedMlp(64), "vector:32").cuda().half(), torch.randn(24, 64).cuda().half()
    fast = torch.compile(zs.accelerate(model, x, goal="memory"), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same(fast, model, torch.randn_like(x), 1e-2)
