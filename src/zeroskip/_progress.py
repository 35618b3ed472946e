"""Progress of long loops: silent in the library, shown where a caller asks for it."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.progress import Progress

Item = TypeVar("Item")

_display: ContextVar[Progress | None] = ContextVar("zeroskip_progress", default=None)


@contextmanager
def showing(progress: Progress) -> Iterator[None]:
    """Starts `progress`, and draws each `track` loop inside the block as one of its bars."""
    token = _display.set(progress)
    try:
        with progress:
            yield
    finally:
        _display.reset(token)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`. Inside `showing`, a bar follows the loop and goes when it ends."""
    progress = _display.get()
    if progress is None:
        yield from items
        return
    task = progress.add_task(description, total=length_of(items) if total is None else total)
    try:
        for item in items:
            yield item
            progress.advance(task)
    finally:
        progress.remove_task(task)


def length_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A DataLoader over a stream has __len__ and raises in it.
        return None
