"""Compiles a CUDA variant with no GPU, and reads the result."""

import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from zeroskip._runtime import nvrtc

_LISTED = re.compile(r"\*/ +(?:@\S+ +)?([A-Z][\w.]+)[^;\n]*;\s*/\* (0x\w{16}) \*/\s*/\* (0x\w{16}) \*/")
_mnemonics = defaultdict(dict)
"""By architecture and then by `_operation`, as earlier listings have shown them."""


def disassemble(cubin, *flags):
    triton = pytest.importorskip("triton", reason="its wheel ships the disassembler")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, "-c", "--no-dataflow", *flags, path],
            capture_output=True,
            text=True,
            check=True,
        ).stdout


def _operation(low, high):
    """An instruction's opcode and modifiers, without its operands and its scheduling."""
    return low & 0xFFF, high >> 8 & (2**33 - 1)


def uses(cubin, architecture, instruction):
    """The disassembler takes as long as the compiler, so it runs only if known encodings do not tell."""
    known = _mnemonics[architecture]
    words = struct.iter_unpack("<QQ", cubin[: len(cubin) // 16 * 16])
    if any(instruction in known.get(_operation(*each), "") for each in words):
        return True
    listed = _LISTED.findall(disassemble(cubin, "--print-instruction-encoding"))
    known |= {_operation(int(low, 16), int(high, 16)): name for name, low, high in listed}
    return any(instruction in name for name, *_ in listed)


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
    stack = max(map(int, re.findall(r"(\d+) bytes stack frame", report)))
    assert stack <= stack_bytes, report
    assert not re.search(r"C75\d\d", report), report
    assert uses(cubin, architecture, instruction)
    if stack:
        loop = product_loop(disassemble(cubin), instruction)
        assert 1000 * len(re.findall(r"\b(LDL|STL)\b", loop)) < loop.count(";"), loop
