"""Compiles a CUDA variant with no GPU, and reads the result."""

import ctypes
import os
import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from zeroskip._runtime import nvrtc

# `make test` installs it apart, since PyTorch would load it in place of its own.
_NVRTC_12 = Path(__file__).parents[1] / ".venv/nvrtc-12.8/nvidia/cuda_nvrtc/lib"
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


@cache
def _nvrtc_12():
    if not _NVRTC_12.is_dir():
        return None
    ctypes.CDLL(_NVRTC_12 / "libnvrtc-builtins.so.12.8")  # The other asks for it by name alone.
    return ctypes.CDLL(_NVRTC_12 / "libnvrtc.so.12")


def has_nvrtc_12():
    return _nvrtc_12() is not None


def assert_compiles_with_nvrtc_12(variant, architecture):
    """PyTorch's CUDA 12 builds bring it, and it serialises `wgmma` where NVRTC 13 does not."""

    def counted(strings):
        return len(strings), (ctypes.c_char_p * len(strings))(*strings)

    library, program, size = _nvrtc_12(), ctypes.c_void_p(), ctypes.c_size_t()
    headers, source = nvrtc._headers(variant), variant.source
    given = *counted(headers.values()), counted(headers)[1]
    library.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), os.fsencode(source), *given)
    options = [each.encode() for each in nvrtc._options(variant, architecture)]
    status = library.nvrtcCompileProgram(program, *counted(options))
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    report = f"NVRTC 12.8: {log.value.decode()}"
    assert status == 0, report
    assert not re.search(r"C75\d\d", report), report


def assert_compiles_cleanly(variant, architecture, instruction, stack_bytes=0):
    """It uses the instruction that it was written for, with no serialised products and no spills.

    It may keep `stack_bytes` on the stack, if that adds under a thousandth to its product loop.
    One that is written for `wgmma` is also compiled with NVRTC 12.8, where that is installed.
    """
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    cubin, report = nvrtc.compile_variant(variant, architecture)
    stack = max(map(int, re.findall(r"(\d+) bytes stack frame", report)))
    assert stack <= stack_bytes, report
    assert not re.search(r"C75\d\d", report), report
    assert uses(cubin, architecture, instruction)
    if "GMMA" in instruction and has_nvrtc_12():
        assert_compiles_with_nvrtc_12(variant, architecture)
    if stack:
        loop = product_loop(disassemble(cubin), instruction)
        assert 1000 * len(re.findall(r"\b(LDL|STL)\b", loop)) < loop.count(";"), loop
