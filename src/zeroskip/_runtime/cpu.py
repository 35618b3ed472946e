"""Names the machine's CPU."""

import platform
from functools import cache
from pathlib import Path


def cpu_name() -> str:
    return _facts().get("model name") or platform.processor() or platform.machine()


@cache
def cpu_model() -> tuple[str, ...]:
    """Tells CPUs apart. A virtual machine may give many models one name, and Arm's have only numbers."""
    numbers = [_facts().get(each, "") for each in ("cpu family", "model", "CPU implementer", "CPU part")]
    return cpu_name(), *(numbers if any(numbers) else [platform.node()])


@cache
def _facts() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
