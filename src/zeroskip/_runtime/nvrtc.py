"""Compiles the package's CUDA sources with the NVRTC that PyTorch's wheels bring. It needs no GPU."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from zeroskip._runtime import cache as disk_cache

_INCLUDE_FOLDER = Path(__file__).parent / "include"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)
_TEGRA = (87, 101, 110)
"""No other GPU runs their machine code, and they run no other's."""


@dataclass(frozen=True)
class Variant:
    """One source file with values for its compile-time constants."""

    source: Path
    constants: tuple[tuple[str, int], ...]
    folders: tuple[Path, ...] = ()
    """Searched for headers after the source's own folder, and before this package's."""

    @classmethod
    def of(cls, source: Path, *folders: Path, **constants: int) -> "Variant":
        return cls(source, tuple((name, int(value)) for name, value in constants.items()), folders)


@cache
def why_unavailable() -> str | None:
    try:
        _version()
    except Exception as error:  # Missing bindings and a missing library raise unrelated types.
        if torch.version.cuda is None:
            return "NVRTC is missing; install a CUDA build of PyTorch"
        major = torch.version.cuda.partition(".")[0]
        if isinstance(error, ImportError):  # PyTorch brings it only on Linux.
            return f'cuda-bindings cannot be imported ({error}); run pip install "cuda-bindings=={major}.*"'
        package = "nvidia-cuda-nvrtc-cu12" if major == "12" else f'"nvidia-cuda-nvrtc=={major}.*"'
        return f"cuda-bindings cannot load NVRTC ({error}); run pip install {package}"
    return None


@cache
def cubin(variant: Variant, architecture: str) -> bytes:
    """The compiled variant, from the disk cache if it is there."""
    sources = variant.source.read_bytes(), _headers(variant)
    key = repr((_version(), architecture, _options(variant, architecture), sources))
    code = disk_cache.read("cubins", key)
    if code is None:
        code, _ = compile_variant(variant, architecture)
        disk_cache.write("cubins", key, code)
    return code


def precompile(variants: Iterable[Variant], architecture: str) -> None:
    """Compiles on all cores. NVRTC releases the interpreter lock."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda variant: cubin(variant, architecture), set(variants)))


def compile_variant(variant: Variant, architecture: str) -> tuple[bytes, str]:
    """The machine code, or PTX, and the assembler's report, which gives registers and spills.

    "sm_86 on sm_90" compiles to PTX for the first, and assembles that for the second.
    """
    from cuda.bindings import nvrtc

    source, options, headers = variant.source, _options(variant, architecture), _headers(variant)
    # Left to find a header itself, NVRTC would look in the working folder first.
    given = len(headers), list(headers.values()), list(headers)
    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), os.fsencode(source), *given))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"{source.name} {dict(variant.constants)} did not compile:\n{report}")
        if _first_target(architecture).startswith("sm_"):
            code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
            checked(nvrtc.nvrtcGetCUBIN(program, code))
        else:
            code = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
            checked(nvrtc.nvrtcGetPTX(program, code))
        _, _, card = architecture.partition(" on ")
        return _assembled(bytes(code), card) if card else (bytes(code), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _assembled(ptx: bytes, architecture: str) -> tuple[bytes, str]:
    """The driver would do it too, but for one kernel at a time."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(2, [f"-arch={architecture}", "-Xptxas=-v"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        nvjitlink.get_info_log(linker, report)
        return bytes(code), report.rstrip(b"\0").decode(errors="replace")
    finally:
        nvjitlink.destroy(linker)


def _first_target(architecture: str) -> str:
    wanted, _, card = architecture.partition(" on ")
    return nearest_target(wanted).replace("sm_", "compute_") if card else nearest_target(wanted)


def nearest_target(architecture: str) -> str:
    """What to compile for, since a GPU may be newer than NVRTC.

    Machine code serves the later GPUs of its major version. Any other needs PTX, which its driver compiles.
    """
    from cuda.bindings import nvrtc

    wanted = int(architecture.removeprefix("sm_").removesuffix("a"))
    known = checked(nvrtc.nvrtcGetSupportedArchs())
    older = [each for each in known if each < wanted and each not in _TEGRA]
    if wanted in known or not older:
        return architecture
    is_kin = max(older) // 10 == wanted // 10 and wanted not in _TEGRA
    return f"{'sm' if is_kin else 'compute'}_{max(older)}"


def _options(variant: Variant, architecture: str) -> list[str]:
    return [
        f"--gpu-architecture={_first_target(architecture)}",
        f"-DIS_HOPPER={int(architecture == 'sm_90a')}",  # __CUDA_ARCH__ may be 900 on a later GPU too.
        "--std=c++17",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
        *(f"-D{name}={value}" for name, value in variant.constants),
    ]


def _headers(variant: Variant) -> dict[bytes, bytes]:
    """The text of every header that the source includes, however indirectly, by the name it is given."""
    headers, files = {}, [variant.source]
    for file in files:
        for name in _INCLUDE.findall(file.read_bytes()):
            if name not in headers:
                folders = (file.parent, variant.source.parent, *variant.folders, _INCLUDE_FOLDER)
                paths = [path for folder in folders if (path := folder / name.decode()).is_file()]
                if not paths:
                    raise RuntimeError(f"{file.name} includes {name.decode()}, which does not exist")
                headers[name] = paths[0].read_bytes()
                files.append(paths[0])
    return headers


@cache
def _version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of cuda.bindings gave, after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0]!r}")
    return result[-1]
