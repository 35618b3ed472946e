"""Compiles the package's C sources with the machine's own compiler, and loads them."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from zeroskip._runtime import cache as disk_cache

_COMPILERS = ("cc", "gcc", "clang")
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread")
_INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)
_REMEDY = "install GCC or Clang, or name one in the environment variable CC"


class NativeError(RuntimeError):
    """Says why C code cannot run here, and what to do about it."""


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    """The floats in one vector register."""
    registers: int
    flags: tuple[str, ...] = ()
    depth: int = 2
    """The eight-bit products that one instruction adds to a lane."""
    has_tiles: bool = False


AVX512 = InstructionSet("AVX-512", 16, 32, ("-march=skylake-avx512", "-mprefer-vector-width=512"))
AVX2 = InstructionSet("AVX2", 8, 16, ("-march=haswell",))
NEON = InstructionSet("NEON", 4, 32)
BASELINE = InstructionSet("baseline", 4, 16)
AVX512_VNNI = InstructionSet("AVX-512 VNNI", 16, 32, (*AVX512.flags, "-mavx512vnni"), 4)
AMX = InstructionSet("AMX", 16, 32, (*AVX512_VNNI.flags, "-mamx-tile", "-mamx-int8"), 4, has_tiles=True)
AVX_VNNI = InstructionSet("AVX-VNNI", 8, 16, (*AVX2.flags, "-mavxvnni"), 4)


@cache
def instruction_set() -> InstructionSet:
    """The one that PyTorch's own kernels use, so ATEN_CPU_CAPABILITY limits both."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), BASELINE)


@cache
def integer_sets(floats: InstructionSet) -> tuple[InstructionSet, ...]:
    """`floats` after its extensions for eight bits, best first. An old compiler may lack some."""
    has = torch.cpu.get_capabilities()
    if floats == AVX512 and has.get("avx512_vnni"):
        return (AMX, AVX512_VNNI, floats) if _may_use_amx() else (AVX512_VNNI, floats)
    return (AVX_VNNI, floats) if floats == AVX2 and has.get("avx_vnni") else (floats,)


def onednn_limit() -> str | None:
    """The best instruction set that the user lets oneDNN use, in its words."""
    limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL").upper()
    return None if limit in ("ALL", "DEFAULT") else limit


def _may_use_amx() -> bool:
    """Linux grants its registers only to a process that asks."""
    is_allowed = "AMX" in (onednn_limit() or "AMX")
    return bool(is_allowed and torch.cpu.get_capabilities().get("amx_int8") and torch.cpu._init_amx())


def options_for(target: InstructionSet) -> list[str]:
    sizes = f"-DLANES={target.lanes}", f"-DREGISTERS={target.registers}", f"-DDEPTH={target.depth}"
    return [*_FLAGS, *target.flags, *sizes]


def load(source: Path, target: InstructionSet) -> ctypes.CDLL:
    """The compiled source, from the disk cache if it is there."""
    if sys.platform == "win32":
        raise NativeError("its C kernels do not build on Windows; use WSL")
    system = (sys.platform, platform.machine(), platform.libc_ver())
    key = repr((system, os.environ.get("CC"), options_for(target), _texts(source)))
    code = disk_cache.read("libraries", key)
    if code is None:
        code = _compile(source, target)
        disk_cache.write("libraries", key, code)
    return _open(code)


def torch_parallel_for() -> ctypes.c_void_p:
    """The address of the function that runs a loop on PyTorch's threads."""
    try:
        # The search covers the libraries that this one depends on.
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)
    except (OSError, AttributeError) as error:
        raise NativeError(f"this build of PyTorch does not share its threads ({error})") from error


def _texts(source: Path) -> list[str]:
    """Of the source and of every header that it includes, however indirectly."""
    files, texts = [source.resolve()], []
    for file in files:
        texts.append(file.read_text())
        headers = [(file.parent / name).resolve() for name in _INCLUDE.findall(texts[-1])]
        files += [each for each in headers if each not in files]
    return texts


def _compiler() -> list[str]:
    if named := os.environ.get("CC", "").strip():
        return shlex.split(named)
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    raise NativeError(f"no C compiler was found; {_REMEDY}")


def _compile(source: Path, target: InstructionSet) -> bytes:
    try:
        compiler = _compiler()
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "library.so"
            command = [*compiler, *options_for(target), str(source), "-o", str(output)]
            finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if not finished.returncode:
                return output.read_bytes()
    except (OSError, ValueError) as error:
        raise NativeError(f"the C compiler could not be run ({error}); {_REMEDY}") from error
    lines = finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    raise NativeError(f"{compiler[0]} could not compile {source.name} ({cause}); {_REMEDY}")


def _open(code: bytes) -> ctypes.CDLL:
    """From a private copy of the checked bytes. Some systems let no code run from the temporary folder."""
    failure = None
    for parent in (None, disk_cache.cache_folder()):
        try:
            with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
                path = Path(folder) / "library.so"
                path.write_bytes(code)
                return ctypes.CDLL(str(path))
        except OSError as error:
            failure = failure or error
    raise NativeError(
        f"the compiled kernels could not be loaded ({failure}); set TMPDIR to a folder that allows programs"
    )
