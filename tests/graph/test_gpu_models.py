import copy
import pickle
import threading

import pytest
import torch
from model_cases import GatedMlp, TinyResNet, assert_same, call, images, layers_of, pruned, steer, tiny_resnet

import zeroskip as zs

pytestmark = pytest.mark.gpu

HALF = 1e-2


def resnet():
    return tiny_resnet(32).cuda().half()


def photos(batch=8):
    return images(batch, 16).cuda().half()


@pytest.mark.parametrize("layout", ["feature_major", "channels_last"])
def test_a_cnn_runs_on_the_sparse_kernels_at_any_batch(monkeypatch, layout):
    steer(monkeypatch, layout)
    model = resnet()
    fast = zs.accelerate(model, photos())
    assert not zs.explain(fast).notes
    assert layers_of(fast)["blocks.1.conv2"].kernel == "vector"
    assert layers_of(fast)["blocks.1.conv2"].fused == ("batch_norm", "residual", "relu")
    for batch in (8, 1, 3):
        assert_same(fast, model, photos(batch), HALF)


def test_the_user_can_capture_it_in_a_graph(monkeypatch):
    steer(monkeypatch)
    model, x = resnet(), photos()
    fast, graph = zs.accelerate(model, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, fast(x))


def test_cuda_graph_replays_and_follows_the_model(monkeypatch):
    steer(monkeypatch)
    model = resnet()
    fast = zs.accelerate(model, photos(), cuda_graph=True)
    assert not zs.explain(fast).notes
    first, second = photos(), photos()
    outputs = [fast(first), fast(second)]
    assert not torch.equal(*outputs)
    assert torch.equal(outputs[0], fast(first))
    for _ in range(3):
        assert_same(fast, model, photos(2), HALF)
    assert sum(graph is not None for graph in fast.forward._graphs.values()) == 2

    other = resnet()
    fast.load_state_dict(other.state_dict())
    for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast.cpu().cuda()):
        for _ in range(3):
            assert_same(twin, other, photos(), HALF)


def test_a_model_that_waits_for_the_gpu_runs_without_a_graph(monkeypatch):
    class Waits(GatedMlp):
        def forward(self, x):
            return super().forward(x) if x.sum().item() < 1e9 else x

    steer(monkeypatch)
    model, x = pruned(Waits()).cuda().half(), torch.randn(16, 32).cuda().half()
    fast = zs.accelerate(model, x, cuda_graph=True)
    assert "without a CUDA graph" in str(zs.explain(fast))
    assert_same(fast, model, x, HALF)
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_threads_on_their_own_streams(monkeypatch, cuda_graph):
    steer(monkeypatch)
    model, inputs = pruned(GatedMlp(64)).cuda().half(), torch.randn(4, 24, 64).cuda().half()
    fast = zs.accelerate(model, inputs[0], cuda_graph=cuda_graph)
    wanted, agreed = [call(fast, x) for x in inputs], []
    torch.cuda.synchronize()

    def work(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.extend(torch.equal(call(fast, x), y) for _ in range(20))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, wanted, strict=True)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert agreed == [True] * 80


def test_it_moves_between_devices_and_runs_under_autocast(monkeypatch):
    steer(monkeypatch)
    model = tiny_resnet(32)
    fast = zs.accelerate(model, images(), goal="memory").cuda()
    with torch.autocast("cuda", torch.float16):
        y = fast(photos().float())
    assert y.dtype == torch.float16
    assert_same(fast.half(), model.cuda(), photos(), HALF)
    assert_same(fast.cpu().float(), model.cpu(), images(), HALF)


def test_a_file_is_tuned_for_the_gpu_that_loads_it(tmp_path):
    model = tiny_resnet(32)
    zs.save(zs.accelerate(model, images(8, 16), goal="memory"), tmp_path / "model.safetensors")
    fast = zs.load(tmp_path / "model.safetensors", lambda: TinyResNet(32), device="cuda", dtype=torch.float16)
    assert layers_of(fast)["blocks.0.conv1"].kernel != "dense"
    assert_same(fast, model.cuda(), photos(), HALF)
    zs.save(fast, tmp_path / "again.safetensors")
    assert_same(
        zs.load(tmp_path / "again.safetensors", lambda: TinyResNet(32), dtype=torch.float32),
        model.cpu(),
        images(),
        HALF,
    )


def test_memory_stays_flat_as_shapes_change(monkeypatch):
    steer(monkeypatch)
    fast = zs.accelerate(pruned(GatedMlp(64)).cuda().half(), torch.randn(24, 64).cuda().half())
    used = []
    for _ in range(2):
        for tokens in range(64, 1600, 8):
            fast(torch.zeros(tokens, 64, device="cuda", dtype=torch.float16))
        used.append(torch.cuda.memory_allocated())
    assert used[0] == used[1]
