import copy
import pickle
import threading
from unittest.mock import patch

import pytest
import torch
from model_cases import (
    GatedMlp,
    TinyResNet,
    assert_same,
    call,
    dictate_times,
    images,
    layers_of,
    pruned,
    tiny_resnet,
    tuned_for,
)
from torch import nn

import zeroskip as zs
from zeroskip._ops.batch_norm import norm_terms

pytestmark = pytest.mark.gpu

HALF = 1e-2


def resnet():
    return tiny_resnet(32).cuda().half()


def photos(batch=8):
    return images(batch, 16).cuda().half()


@pytest.mark.parametrize("layout", ["feature_major", "channels_last"])
def test_a_cnn_runs_on_the_sparse_kernels_at_any_batch(layout):
    model = resnet()
    fast = tuned_for(model, layout)
    for batch in (8, 1, 3):
        assert_same(fast, model, photos(batch), HALF)


def test_a_stem_and_a_depthwise_conv_run_on_their_own_kernels(monkeypatch, tmp_path):
    def build():
        depthwise = nn.Conv2d(16, 16, 5, padding=2, groups=16), nn.BatchNorm2d(16), nn.SiLU()
        return nn.Sequential(TinyResNet().stem, *depthwise, nn.Conv2d(16, 32, 1))

    dictate_times(
        monkeypatch, lambda operation, *_: 1.0 if operation.kernel in ("stem", "depthwise") else 9.0
    )
    model = pruned(build(), "2:4", None, skip=["0.0"]).cuda().half()
    fast = zs.accelerate(model, photos(), cuda_graph=True, compile=False)
    layers = layers_of(fast)
    assert (layers["0.0"].kernel, layers["0.0"].fused) == ("stem", ("batch_norm", "relu", "max_pool"))
    assert (layers["1"].kernel, layers["1"].reason) == ("depthwise", "not pruned; a dense kernel")
    zs.save(fast, tmp_path / "model.safetensors")
    for each in (fast, zs.load(tmp_path / "model.safetensors", build, device="cuda")):
        for x in (photos(), photos(3), images(1, 37).cuda().half()):
            assert_same(each, model, x, HALF)
    assert_same(fast.cpu().float(), model.cpu(), images(), HALF)


def test_the_user_can_capture_it_in_a_graph():
    model, x = resnet(), photos()
    fast, graph = zs.accelerate(model, x, goal="memory", cuda_graph=True), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, fast(x))


def test_cuda_graph_replays_and_follows_the_model():
    model = resnet()
    fast = zs.accelerate(model, photos(), goal="memory", cuda_graph=True)
    assert zs.explain(fast).cuda_graph
    assert layers_of(fast)["blocks.1.conv2"].fused == ("batch_norm", "residual", "relu")
    first, second = photos(), photos()
    outputs = [fast(first), fast(second), fast(first), fast(second)][2:]
    assert not torch.equal(*outputs)
    assert torch.equal(outputs[0], fast(first))
    for _ in range(3):
        assert_same(fast, model, photos(2), HALF)
    with patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        fast(first), call(fast, photos(2))
    assert replay.call_count == 2
    assert not zs.explain(fast).notes

    other = resnet()
    fast.load_state_dict(other.state_dict())
    for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast.cpu().cuda()):
        for _ in range(3):
            assert_same(twin, other, photos(), HALF)


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: torch.linalg.inv(x[:4, :4].float()).sum()]
)
def test_a_model_that_waits_for_the_gpu(wait):
    class Waits(GatedMlp):
        def forward(self, x):
            return super().forward(x) + 0 * wait(x)

    model, x = pruned(Waits()).cuda().half(), torch.randn(16, 32).cuda().half()
    fast = zs.accelerate(model, x, cuda_graph=True, compile=False)
    for _ in range(3):
        assert_same(fast, model, x, HALF)
    assert torch.randn(4, device="cuda").isfinite().all()


def test_a_replay_keeps_what_shares_memory():
    class Views(GatedMlp):
        def forward(self, x, row):
            y = super().forward(x.mul_(2)) + row
            return y[:, 1], y[2:], x[3:, 5:], self.norm.bias[:4], (2 * y)[:, :1].expand_as(y)

    model = pruned(Views()).cuda().half()
    fast = tuned_for(model, None, replays=True)
    for _ in range(4):
        x, row = torch.randn(2, 16, 32).cuda().half(), torch.randn(32).cuda().half().expand(16, 32)
        results = [(*call(each, (given := x.clone()[1], row)), given) for each in (fast, model)]
        for column, rows, corner, *_ in results:
            column.add_(1), rows.mul_(2), corner.zero_()
        torch.testing.assert_close(*results, rtol=HALF, atol=HALF, check_stride=True)
    assert fast.forward.capture.is_replayed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_terms_of_many_norms(dtype):
    sizes, epsilons = [3, 1500, *[16] * 70], [0.1 * (1 + index % 2) for index in range(72)]
    norms = [[*(torch.rand(5, size, device="cuda") + 0.5).to(dtype)] for size in sizes]
    norms[1][2:], norms[0][4] = [None] * 3, norms[0][4].float()
    vectors = [each for norm in norms for each in norm]
    wanted = norm_terms([each if each is None else each.cpu() for each in vectors], epsilons)
    torch.testing.assert_close(norm_terms(vectors, epsilons), wanted, check_device=False)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_threads_on_their_own_streams(cuda_graph):
    model, inputs = pruned(GatedMlp(64)).cuda().half(), torch.randn(4, 24, 64).cuda().half()
    fast = zs.accelerate(model, inputs[0], goal="memory", cuda_graph=cuda_graph, compile=False)
    wanted, agreed = [call(fast, x) for x in inputs], []
    torch.cuda.synchronize()

    def work(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.extend(torch.equal(call(fast, x), y) for _ in range(20))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, wanted, strict=True)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert agreed == [True] * 80


def test_it_moves_between_devices_and_runs_under_autocast():
    model = tiny_resnet(32)
    fast = zs.accelerate(model, images(), goal="memory").cuda()
    with torch.autocast("cuda", torch.float16):
        y = fast(photos().float())
    assert y.dtype == torch.float16
    assert_same(fast.half(), model.cuda(), photos(), HALF)
    assert layers_of(fast)["blocks.0.conv1"].kernel == "vector"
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


def test_memory_stays_flat_as_shapes_change():
    fast = zs.accelerate(pruned(GatedMlp(64)).cuda().half(), torch.randn(24, 64).cuda().half(), compile=False)
    used = []
    for _ in range(2):
        for tokens in range(64, 1600, 8):
            fast(torch.zeros(tokens, 64, device="cuda", dtype=torch.float16))
        used.append(torch.cuda.memory_allocated())
    assert used[0] == used[1]
