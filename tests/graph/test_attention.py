"""Attention that is written out runs as one launch. Without a GPU, Triton's interpreter stands in."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from layer_cases import assert_as_accurate
from model_cases import assert_same, call, calls_in, pruned, tuned_for
from torch import nn

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
DTYPES = [torch.float16] if IS_INTERPRETED else [torch.float16, torch.bfloat16]


def with_kernel(test):
    return test if IS_INTERPRETED else pytest.mark.gpu(test)


@pytest.fixture(autouse=True)
def _kernel_on_a_cpu(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr("zeroskip._kernels.attention._has_kernel", lambda *_: True)


@pytest.mark.skipif(IS_INTERPRETED, reason="it is the caller")
def test_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.7")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(("capability", "keys", "depth"), [(86, 128, 128), (86, 256, 64), (90, 49, 32)])
def test_it_compiles_for_the_shared_memory_of_a_small_gpu(monkeypatch, capability, keys, depth):
    triton = pytest.importorskip("triton")
    from zeroskip._kernels.attention import kernel, launch_attention

    target, compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), []
    driver = Mock(get_current_target=lambda: target, get_current_device=lambda: -capability)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    run = partial(kernel.attend.run, warmup=True)
    monkeypatch.setattr(kernel.attend, "run", lambda *args, grid, **_: compiled.append(run(*args, grid=grid)))
    x, bias = torch.empty(2, keys, depth).half(), torch.empty(2, keys, keys).half()
    launch_attention(x, x.mT, x, [bias, bias], 0.5, x)
    assert "mma" in compiled[0].asm["ptx"]
    assert compiled[0].metadata.shared <= 99 * 1024


class Attends(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, *tensors):
        return self.body(*tensors)


def operands(dtype, queries=9, keys=9, depth=8, width=8):
    """Of six windows and two heads: q, k, v, a bias for each head, and a mask for each of three windows."""
    shapes = [(6, queries, 2, depth), (6, keys, 2, depth), (6, keys, 2, width)]
    heads = [torch.randn(shape).to(DEVICE, dtype).transpose(1, 2) for shape in shapes]
    return (*heads, *(torch.randn(count, queries, keys).to(DEVICE, dtype) for count in (2, 3)))


def windows(q, k, v, bias, mask):
    scores = (q @ k.transpose(-2, -1)) * 0.3 + bias
    scores = (scores.view(2, 3, *scores.shape[1:]) + mask[:, None]).view(scores.shape)
    return F.dropout(scores.softmax(-1), 0.5, False).matmul(v).transpose(1, 2).reshape(6, q.shape[2], -1)


def added_in_place(q, k, v, bias, mask):
    scores = torch.matmul(q, k.mT) / 3
    scores += bias[0, 0]
    return torch.softmax(scores, 3) @ v


def changed_meanwhile(q, k, v, bias, mask):
    weights = ((q := q.clone()) @ k.mT).softmax(-1)
    return weights @ q.add_(1)


FUSED = {
    "windows": windows,
    "added in place": added_in_place,
    "bare": lambda q, k, v, *_: torch.bmm(F.softmax(torch.bmm(q[0], k[0].mT), dim=-1), v[0]),
    "read transposed": lambda q, k, v, *_: ((q @ k.mT).softmax(-1) @ v).transpose(1, 2),
}
LEFT_ALONE = {
    "changed meanwhile": changed_meanwhile,
    "another axis": lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v,
    "weights read again": lambda q, k, v, *_: (w := (q @ k.mT).softmax(-1)) @ v + w[..., :1],
    "scores read again": lambda q, k, v, *_: (s := q @ k.mT).softmax(-1) @ v + s[..., :1],
    "shared keys": lambda q, k, v, *_: (q @ k[:, :1].mT).softmax(-1) @ v,
    "shared values": lambda q, k, v, *_: (q @ k.mT).softmax(-1) @ v[0],
    "scaled late": lambda q, k, v, bias, _: ((q @ k.mT + bias) * 2).softmax(-1) @ v,
    "divided into": lambda q, k, v, *_: (2 / (q.abs() @ k.abs().mT)).softmax(-1) @ v,
    "a number added": lambda q, k, v, *_: (q @ k.mT + 1).softmax(-1) @ v,
    "three addends": lambda q, k, v, bias, _: (q @ k.mT + bias + bias + bias).softmax(-1) @ v,
    "scores broadcast": lambda q, k, v, bias, _: (q[:, :1] @ k[:, :1].mT + bias).softmax(-1) @ v,
    "rows regrouped": lambda q, k, v, *_: (q @ k.mT).view(6, 2, 27, 3).softmax(-1) @ v[:, :, :3],
}


def check(body, tensors, is_fused, **mode):
    fast = tuned_for(Attends(body), None, tensors, **mode)
    ours, pytorch = call(fast, tensors), body(*tensors)
    assert ("attention" in calls_in(fast)) == is_fused
    assert ours.stride() == pytorch.stride()
    assert_as_accurate(ours, body(*(each.double() for each in tensors)), pytorch)


@with_kernel
@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_ways_to_write_it(name):
    check((FUSED | LEFT_ALONE)[name], operands(torch.float16), name in FUSED)


@with_kernel
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(49, 49, 32, 32), (1, 256, 64, 3), (130, 1, 1, 128), (70, 128, 128, 128)])
def test_any_size_up_to_the_limits(dtype, sizes):
    check(windows, operands(dtype, *sizes), True)


@with_kernel
@pytest.mark.parametrize("sizes", [(4, 257, 8, 8), (4, 8, 129, 8), (4, 129, 8, 65)])
def test_larger_sizes_are_left_to_pytorch(sizes):
    check(windows, operands(torch.float16, *sizes), False)


@with_kernel
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float16).min, torch.nan])
def test_a_query_whose_keys_are_all_masked_gives_what_pytorch_does(hidden):
    *_, mask = tensors = operands(torch.float16)
    mask[1, 2], mask[2, 3, :4] = hidden, hidden
    ours = call(tuned_for(Attends(windows), None), tensors)
    torch.testing.assert_close(ours, windows(*tensors), rtol=0.01, atol=0.01, equal_nan=True)


@with_kernel
@pytest.mark.parametrize("compiles", [False, True])
def test_swin_at_other_batches_too(compiles):
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    blocks = (swin.SwinTransformerBlock(32, 2, [4, 4], [shift, shift]) for shift in (0, 2))
    model, x = pruned(nn.Sequential(*blocks)).to(DEVICE).half(), torch.randn(5, 8, 8, 32).to(DEVICE).half()
    fast = tuned_for(model, None, x[:2], compiles=compiles, replays=not IS_INTERPRETED)
    for _ in range(3):
        assert_same(fast, model, x[:2], 1e-2)
    assert calls_in(fast).count("attention") == 2
    assert not fast.forward.capture.notes
    for batch in () if IS_INTERPRETED and compiles else (3, 5):  # Inductor serves only the example's.
        assert_same(fast, model, x[:batch], 1e-2)
