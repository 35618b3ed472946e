"""The disk cache. Losing it only costs time, so no fault in it is ever an error."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("ZEROSKIP_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "zeroskip"  # noqa: PTH111


def read(section: str, key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = _path(section, key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == hashlib.sha256(content).digest() else None


def write(section: str, key: str, content: bytes) -> None:
    """Renames the entry into place, so that another process sees all of it or none."""
    path = _path(section, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)


def _path(section: str, key: str) -> Path:
    return cache_folder() / section / hashlib.sha256(key.encode()).hexdigest()[:40]
