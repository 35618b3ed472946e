"""Compiles a CUDA variant with no GPU, and reads the result."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from zeroskip._runtime import nvrtc


def disassemble(cubin):
    triton = pytest.importorskip("triton", reason="its wheel ships the disassembler")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, "-c", path], capture_output=True, text=True, check=True
        ).stdout


def assert_compiles_cleanly(variant, architecture, instruction, stack_bytes=0):
    """It has no spills and no serialised products, and it uses the instruction that it was written for."""
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    cubin, report = nvrtc.compile_variant(variant, architecture)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= stack_bytes, report
    assert not re.search(r"C75\d\d", report), report
    assert instruction in disassemble(cubin)
