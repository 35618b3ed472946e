"""The hardware and the versions that a figure was measured with."""

import json
import platform
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

import zeroskip
from zeroskip._runtime.cpu import cpu_name
from zeroskip._runtime.gpu import gpu_name


@dataclass(frozen=True)
class Environment:
    device: str
    threads: int
    versions: dict[str, str | None]
    commit: str | None

    @classmethod
    def of(cls, device: torch.device) -> "Environment":
        versions = {
            "zeroskip": zeroskip.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": str(torch.backends.cudnn.version()) if device.type == "cuda" else None,
            "triton": installed_version("triton"),
        }
        return cls(device_name(device), torch.get_num_threads(), versions, _commit())


def device_name(device: torch.device) -> str:
    return gpu_name(device) if device.type == "cuda" else cpu_name()


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Of the checkout that this runs from, or of the git URL that it was installed from."""
    root = Path(zeroskip.__file__).parents[2]
    try:
        if (root / ".git").exists() and (root / "src" / "zeroskip").is_dir():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        origin = json.loads(metadata.distribution("zeroskip").read_text("direct_url.json") or "{}")
    except (OSError, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
