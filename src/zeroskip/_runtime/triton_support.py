"""Whether Triton can launch a kernel here, and how. It builds its launcher from C on first use."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from functools import cache
from typing import Any

from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.launch import limit_carveout

# Triton's code for anything later has instructions that only that architecture runs.
_NEWEST_PORTABLE = 8, 9


def launcher(kernel: Any, grid: tuple[int, ...], gpu: Gpu | None) -> Callable[..., object]:
    """`kernel[grid]`. For a stand-in it compiles as for the other card, and must fit its shared memory."""
    launch = kernel[grid]
    if gpu is None or gpu.real is None:
        return launch
    architecture = "sm{}{}".format(*min(gpu.capability, gpu.real.capability, _NEWEST_PORTABLE))
    return lambda *arguments, **named: _hold_to(gpu, launch(*arguments, arch=architecture, **named))


@cache
def _hold_to(gpu: Gpu, compiled: Any) -> None:
    if (needed := compiled.metadata.shared) > gpu.shared_bytes:
        raise RuntimeError(
            f"{compiled.name} needs {needed} bytes of shared memory, and {gpu.name} has {gpu.shared_bytes}"
        )
    limit_carveout(compiled.function, gpu)


@cache
def why_no_triton() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    # The compiler and the folder that Triton itself would take.
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "Triton finds no C compiler; install GCC or Clang, or name one in the environment variable CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    command = [compiler, "-fsyntax-only", "-I", sysconfig.get_path("include", scheme), "-x", "c", "-"]
    try:
        finished = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        return f"Triton cannot run the C compiler ({error}); name one in the environment variable CC"
    if finished.returncode:
        return f"Triton cannot compile Python.h with {compiler}; install Python's headers, as in python3-dev"
    return None
