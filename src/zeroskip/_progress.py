"""Progress of long loops: silent in the library, shown where a caller asks for it."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.progress import Progress

Item = TypeVar("Item")

_display: ContextVar[Progress | None] = ContextVar("zeroskip_progress", default=None)

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0


class ProgressLines(Progress):
    """For a log: a plain line now and then, in place of bars. A thread writes it, as one step may be long."""

    def __init__(self, write: Callable[[str], None]):
        super().__init__(disable=True)
        self._write, self._stopped = write, threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _report(self) -> None:
        start, pause = time.monotonic(), _FIRST_LINE_SECONDS
        while not self._stopped.wait(pause):
            loops = [
                f"{task.description} {task.completed:.0f}/{task.total or '?'}"
                if (task.total or task.completed) > 1
                else task.description
                for task in self.tasks
            ]
            self._write(
                f"[{timedelta(seconds=round(time.monotonic() - start))}] {' > '.join(loops) or 'Working'}"
            )
            pause = _LINE_SECONDS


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
