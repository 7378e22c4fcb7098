"""Counts of requests and bytes, from which a job is priced."""

import threading
from collections import Counter


class Meter:
    """Thread-safe counters named ``service.what``, such as ``s3.put`` or ``redis.bytes_read``."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, service: str, what: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[f"{service}.{what}"] += amount

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
