"""Parallel requests for the stores whose every request is a slow round trip."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class RequestPool(ThreadPoolExecutor):
    def each(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        # A lone request skips the hand-off to another thread.
        return [call(items[0])] if len(items) == 1 else list(self.map(call, items))

    def close(self) -> None:
        self.shutdown(cancel_futures=True)
