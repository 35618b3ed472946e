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


def small_gpu(capability):
    return Gpu("small", capability, multiprocessors=16, shared_bytes=99 * 1024, l2_bytes=2**22)


def compiled_step(heads, dtype, capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    target, compiled = GPUTarget("cuda", 10 * capability[0] + capability[1], 32), []
    backend = triton.compiler.make_backend(target)

    class Compiling(GpuAttention):
        def _launch(self, kernel, grid, shared, **own):
            given = {name: shared[name] for name in kernel.arg_names if name in shared} | own
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**given)
            options, *description = kernel._pack_args(backend, given, *bound)
            source = triton.compiler.ASTSource(kernel, *description)
            compiled.append(triton.compile(source, target, options.__dict__))

    attention = Compiling(Storage([heads], dtype, torch.device("cpu")), small_gpu(capability))
    attention.step(0, torch.tensor([[0]]), operands(heads, 1, heads.size, dtype, "cpu"))
    return compiled[0]


def test_a_step_on_hopper_reads_only_its_position_and_its_tables_before_it_waits():
    step = compiled_step(Heads(32, 8, 128, 0.1), torch.bfloat16, (9, 0))
    before, after = step.asm["ptx"].split("griddepcontrol.wait")
    assert step.metadata.shared <= 99 * 1024
    assert "cp.async.cg" in after
    assert "cp.async.bulk.prefetch" in before
    assert "st.global" not in before
    assert all("b64" in line for line in before.splitlines() if ".global" in line and "ld." in line)


def test_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on loops under NumPy 2.4")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    torch.manual_seed(0)
    cached_attention._attention_for = lambda storage: GpuAttention(storage, small_gpu((8, 0)))
    # Small tiles, so that few tokens meet every loop.
    gpu.step_config = lambda *_: gpu.StepConfig(tile=16, most_splits=4, merged_elements=256)
    gpu.prompt_config = lambda *_: gpu.PromptConfig(rows=32, tile=16, warps=4, stages=2)
    check_generation(Heads(3, 1, 24, 0.2, window=40, softcap=2.0), torch.float16, "cpu", seed=199, longest=60)
