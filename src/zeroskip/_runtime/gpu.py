"""The facts about a GPU that choosing and launching a kernel depend on."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""
    l2_bytes: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def architecture(self) -> str:
        """NVRTC's name for it. The suffix unlocks wgmma."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if self.is_hopper else ''}"


def hopper_shared_bytes(resident_blocks: int) -> int:
    """The most shared memory that each of this many blocks on one multiprocessor may ask for."""
    return 228 * 1024 // resident_blocks - 1024


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None unless `device`, which must carry its index, is an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        properties.name,
        (properties.major, properties.minor),
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        properties.L2_cache_size,
    )
