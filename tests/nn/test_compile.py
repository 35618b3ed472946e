import pytest
import torch
import torch.nn.functional as F
from model_cases import GatedMlp, assert_same, call, feature_major, images, pruned, tiny_resnet  # noqa: F401
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import zeroskip as zs

pytestmark = pytest.mark.usefixtures("feature_major")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def packed(*shape):
    weight = torch.randn(shape)
    return zs.pack(weight * zs.mask(weight, "vector:16", 0.5))


def test_a_cnn_compiles_once_for_every_batch():
    model, counter = tiny_resnet(), CompileCounterWithBackend("aot_eager")
    fast = zs.accelerate(model, images(), goal="memory", cuda_graph=True)
    fast = torch.compile(fast, fullgraph=True, dynamic=True, backend=counter)
    for batch in (2, 4, 5):
        assert_same(fast, model, images(batch))
    assert counter.frame_count == 1
    called = [str(node.target) for node in counter.graphs[0].graph.nodes]
    assert called.count("zeroskip.layer") == 6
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
        fast = zs.accelerate(model, torch.randn(9, 32), goal="memory")
        assert_same(torch.compile(fast, fullgraph=True, backend="eager"), model, torch.randn(9, 32))


def test_it_follows_new_weights_and_modules():
    model, x = tiny_resnet(), images()
    fast = zs.accelerate(tiny_resnet(), x, goal="memory")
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

    x = torch.randn(2, 8, 6, 6)
    torch.testing.assert_close(
        torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x), check_stride=True
    )


def test_a_backward_pass_raises_only_when_it_runs():
    weight, x = packed(32, 16), torch.randn(4, 16, requires_grad=True)
    y = torch.compile(lambda x: zs.linear(x, weight), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y, x @ weight.to_dense().T)
    with pytest.raises(zs.ZeroskipError, match="no backward pass"):
        y.sum().backward()


def test_opcheck():
    weight, x = packed(32, 16), torch.randn(2, 9, 16)
    settings = ([32, 16], [], [], "relu", "feature_major", None, False)
    arguments = (x, None, torch.randn(32), None, weight._handle, *settings)
    checks = torch.library.opcheck(torch.ops.zeroskip.layer.default, arguments)
    checks |= torch.library.opcheck(torch.ops.zeroskip.convert.default, (x, "feature_major", True))
    assert set(checks.values()) == {"SUCCESS"}


def test_a_graph_that_outlives_its_weight_raises():
    handle = packed(32, 16)._handle
    with pytest.raises(zs.ZeroskipError, match="no longer exists"):
        torch.ops.zeroskip.unpack(handle, [32, 16], torch.float32, torch.device("cpu"))


def test_siblings_share_a_conversion_under_the_compiler():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            return self.q(x) @ self.k(x).T @ self.v(x) if len(x) else x

    model, counter = pruned(Attention()), CompileCounterWithBackend("eager")
    fast = torch.compile(
        zs.accelerate(model, torch.randn(9, 32), goal="memory"), fullgraph=True, backend=counter
    )
    for _ in range(2):
        assert_same(fast, model, torch.randn(9, 32))
    assert counter.frame_count == 1
    assert [str(node.target) for node in counter.graphs[0].graph.nodes].count("zeroskip.convert") == 1


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs():
    model, x = pruned(GatedMlp(64), "vector:32").cuda().half(), torch.randn(24, 64).cuda().half()
    fast = torch.compile(zs.accelerate(model, x, goal="memory"), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same(fast, model, torch.randn_like(x), 1e-2)
