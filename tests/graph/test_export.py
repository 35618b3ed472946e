"""An accelerated model deploys."""

import subprocess
import sys

import pytest
import torch
from model_cases import TinyResNet, call, images, pruned, tuned_for

import zeroskip as zs

FRESH_PROCESS = """
import sys, torch, zeroskip
program, (x, wanted) = torch.export.load(sys.argv[1] + "/model.pt2"), torch.load(sys.argv[1] + "/io.pt")
zeroskip.PackedWeight.to_dense = None
for each in (program, program.run_decompositions()):
    torch.testing.assert_close(each.module()(x), wanted, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_exported_model_runs_packed_in_a_fresh_process(device, tmp_path, monkeypatch):
    model, x = pruned(TinyResNet(32), "unstructured", 0.9).to(device), images(5).to(device)
    fast = zs.accelerate(model, x[:2], goal="memory")
    program = torch.export.export(fast, (x[:2],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert sum(node.target is torch.ops.zeroskip.layer.default for node in program.graph.nodes) == 7
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, call(model, x)), tmp_path / "io.pt")
    monkeypatch.setenv("PYTHONPATH", zs.__path__[0] + "/..")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path], check=True)


@pytest.mark.filterwarnings("ignore")
def test_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    for layer, *pattern in zip(
        model, ["unstructured", "2:4", "shuffled:4", "16:2:8"], [0.8, None, 0.5, None], strict=True
    ):
        pruned(layer, *pattern)
    fast, x = tuned_for(model.eval(), None), torch.randn(3, 32)
    torch.onnx.export(fast, (x,), tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), call(model, x))
    with pytest.raises(zs.ZeroskipError, match="to_dense"):
        torch.onnx.export(fast, (x,), tmp_path / "model.onnx", dynamo=False)


def test_layers_of_different_formats_are_exported():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    for layer, *pattern in zip(model, ["unstructured", "2:4", "vector:4"], [0.8, None, 0.5], strict=True):
        pruned(layer, *pattern)
    fast, x = tuned_for(model.eval(), None), torch.randn(3, 32)
    torch.testing.assert_close(call(torch.export.export(fast, (x,)).module(), x), call(model, x))
