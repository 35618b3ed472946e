"""Helper threads that end with the call that started them, wherever Ctrl-C lands."""

import _thread
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from zeroskip._errors import ZeroskipError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Running(threading.local):
    def __init__(self) -> None:
        self.helpers: set[Helper] = set()


_running = _Running()


class Helper:
    """A thread whose work returns once it finds None in `inbox`."""

    def __init__(self, inbox: SimpleQueue[Any]):
        self._inbox, self._starting, self._is_stopped = inbox, threading.Lock(), False
        self._thread: threading.Thread | None = None
        self._siblings = _running.helpers

    def start(self, work: Callable[[], None], fail: Callable[[Exception], None]) -> None:
        self._siblings.add(self)
        # An interrupt inside Thread.start can keep a lock that the new thread then waits for. Only the
        # main thread is interrupted, so a bare one does the starting.
        _thread.start_new_thread(self._launch, (threading.Thread(target=work, daemon=True), fail))

    def stop(self) -> None:
        """May be called at any point, and again."""
        with self._starting:
            self._is_stopped = True
        self._inbox.put(None)
        if self._thread is not None:
            self._thread.join()
        self._siblings.discard(self)

    def _launch(self, thread: threading.Thread, fail: Callable[[Exception], None]) -> None:
        with self._starting:
            try:
                if not self._is_stopped:
                    thread.start()
                    self._thread = thread
            except RuntimeError as error:
                fail(ZeroskipError(f"{error}: each calibration batch takes two. Pass fewer, larger batches."))


def stopping_helpers(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """An interrupt can skip the exit of a `with` block. This stops the helpers that were left so."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        earlier = set(_running.helpers)
        try:
            return function(*args, **kwargs)
        finally:
            for helper in _running.helpers - earlier:
                helper.stop()

    return guarded
