"""Progress of long loops: silent in the library, shown where a caller asks for it, and cut short in time."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.progress import Progress

Item = TypeVar("Item")

_display: ContextVar[Progress | None] = ContextVar("zeroskip_progress", default=None)
_deadline: ContextVar[float] = ContextVar("zeroskip_deadline", default=math.inf)

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0


class OutOfTime(BaseException):
    """Like an interrupt, it passes through code that handles errors."""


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


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Inside the block a `track` loop raises OutOfTime once `time.monotonic()` has passed `deadline`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Generator[Item, None, None]:
    """Yields `items`. Inside `showing`, a bar follows the loop and goes when it ends."""
    progress = _display.get()
    if progress is None:
        yield from map(_in_time, items)
        return
    task = progress.add_task(description, total=length_of(items) if total is None else total)
    try:
        for item in items:
            yield _in_time(item)
            progress.advance(task)
    finally:
        progress.remove_task(task)


@contextmanager
def step(description: str) -> Iterator[None]:
    """A loop of one turn."""
    with closing(track(iter([None]), description)) as turns:
        next(turns)
        yield


def _in_time(item: Item) -> Item:
    if time.monotonic() > _deadline.get():
        raise OutOfTime
    return item


def length_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A DataLoader over a stream has __len__ and raises in it.
        return None
