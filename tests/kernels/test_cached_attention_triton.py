"""The Triton kernels with no GPU: compiled, and run in the interpreter, which needs its own process."""

import os
import subprocess
import sys

import pytest
import torch
from cached_attention_cases import check_generation, operands

from zeroskip._kernels.cached_attention import gpu
from zeroskip._kernels.cached_attention.gpu import GpuAttention
from zeroskip._kernels.cached_attention.storage import Heads, Storage
from zeroskip._ops import cached_attention
from zeroskip._runtime.gpu import Gpu

triton = pytest.importorskip("triton")

SMALL_GPU = Gpu("small", (8, 6), multiprocessors=16, shared_bytes=99 * 1024, l2_bytes=2**22)


def test_a_prompt_pass_fits_the_smallest_gpu():
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    target, compiled = GPUTarget("cuda", 86, 32), []
    backend = triton.compiler.make_backend(target)

    class Compiling(GpuAttention):
        def _launch(self, kernel, grid, shared, **own):
            given = {name: shared[name] for name in kernel.arg_names if name in shared} | own
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**given)
            options, *description = kernel._pack_args(backend, given, *bound)
            source = triton.compiler.ASTSource(kernel, *description)
            compiled.append(triton.compile(source, target, options.__dict__))

    heads = Heads(32, 8, 128, 0.1)
    attention = Compiling(Storage([heads], torch.bfloat16, torch.device("cpu")), SMALL_GPU)
    attention.prompt(0, operands(heads, 32, 128, torch.bfloat16, "cpu"))
    _, attend = compiled
    assert attend.metadata.shared <= SMALL_GPU.shared_bytes
    assert "cp.async.cg" in attend.asm["ptx"]


def test_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on loops under NumPy 2.4")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    torch.manual_seed(0)
    cached_attention._attention_for = lambda storage: GpuAttention(storage, SMALL_GPU)
    # Small tiles, so that few tokens meet every loop.
    gpu.step_config = lambda *_: gpu.StepConfig(tile=16, most_splits=4, merged_elements=256)
    gpu.prompt_config = lambda *_: gpu.PromptConfig(rows=32, tile=16, warps=4, stages=2)
    check_generation(Heads(3, 1, 24, 0.2, window=40, softcap=2.0), torch.float32, "cpu", seed=199, longest=60)
