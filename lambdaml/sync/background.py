"""Collectives that run while their caller computes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Pending(Future[T]):
    def __init__(self, queue: "Queue") -> None:
        super().__init__()
        self._queue = queue

    def wait(self) -> T:
        """The result, or the collective's error. The group's timeout bounds the wait."""
        started = time.monotonic()
        try:
            return self.result()
        finally:
            self._queue.count_wait(started)


class Queue:
    """Runs calls one after the other, each in a thread that ends with it: a warm sandbox keeps none."""

    def __init__(self) -> None:
        self._last: threading.Thread | None = None
        self._inside = threading.local()
        self.blocked_seconds = 0.0  # for which collectives have held their caller up

    def start(self, call: Callable[[], T]) -> Pending[T]:
        pending, before = Pending[T](self), [self._last]
        pending.set_running_or_notify_cancel()  # the other ranks count on it

        def run() -> None:
            self._inside.is_running = True
            if thread := before.pop():
                thread.join()
            try:
                pending.set_result(call())
            except BaseException as error:
                pending.set_exception(error)

        self._last = threading.Thread(target=run, name="lambdaml-collective", daemon=True)
        self._last.start()
        return pending

    def count_wait(self, since: float) -> None:
        if not getattr(self._inside, "is_running", False):
            self.blocked_seconds += time.monotonic() - since

    def drain(self) -> None:
        """Wait for all that was started, unless this is one of those calls."""
        if self._last and not getattr(self._inside, "is_running", False):
            self._last.join()
            self._last = None
