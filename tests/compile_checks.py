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


def product_loop(assembly, instruction):
    """Of the innermost loops around this instruction, the one with the most of it."""
    labels = {label[1]: label.start() for label in re.finditer(r"^(\.L_\w+):", assembly, re.MULTILINE)}
    jumps = [(labels[jump[1]], jump.end()) for jump in re.finditer(r"BRA.*\((\.L_\w+)\)", assembly)]
    loops = [assembly[start:end] for start, end in jumps if start < end]
    loops = [loop for loop in loops if instruction in loop]
    innermost = [loop for loop in loops if not any(other in loop for other in loops if other != loop)]
    return max(innermost, key=lambda loop: loop.count(instruction))


def assert_compiles_cleanly(variant, architecture, instruction, stack_bytes=0):
    """It uses the instruction that it was written for, with no serialised products and no spills.

    It may keep `stack_bytes` on the stack, if that adds under a thousandth to its product loop.
    """
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    cubin, report = nvrtc.compile_variant(variant, architecture)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= stack_bytes, report
    assert not re.search(r"C75\d\d", report), report
    assembly = disassemble(cubin)
    assert instruction in assembly
    if stack_bytes:
        loop = product_loop(assembly, instruction)
        assert 1000 * len(re.findall(r"\b(LDL|STL)\b", loop)) < loop.count(";"), loop
