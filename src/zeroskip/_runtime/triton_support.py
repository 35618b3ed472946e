"""Whether Triton can launch a kernel here. It builds its launcher from C on first use."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from functools import cache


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
