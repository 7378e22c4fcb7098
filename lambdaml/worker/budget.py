"""``--max-cost``. A rank knows only its own cost, so the gang adds up when one has used its share of what was left."""

import math
import time
from collections.abc import Callable

import numpy as np

from lambdaml.jobs.documents import Marker
from lambdaml.jobs.prices import cost
from lambdaml.jobs.record import Record
from lambdaml.sync.group import Group

# What a rank does between the signal and its exit: rounds, writes to the store, and seconds beside the checkpoint.
_LAST_ROUNDS, _LAST_WRITES, _LAST_SECONDS = 5, 10, 0.2
_NEAR_ENOUGH = 0.02  # of the cap


class Budget:
    def __init__(self, record: Record, marker: Marker, counts: Callable[[], dict[str, float]]) -> None:
        self._cap, self._prices, self._counts = marker.options.max_cost, record.prices(), counts
        self._left = (self._cap or math.inf) + marker.spent_before - cost(marker.counts, self._prices)
        self._allowance, self._workers = self._left / marker.workers, marker.workers
        self._last_writes = cost({"s3.put": _LAST_WRITES * record.is_remote}, self._prices)
        self._began = time.monotonic()
        self._requests: float | None = None
        self._each_round = 0.0

    def decided(self) -> None:
        """A round has ended. Notes what its requests cost."""
        if self._cap:
            before, self._requests = self._requests, self._split()[1]
            if before is not None:
                self._each_round += (self._requests - before - self._each_round) * (0.2 if self._each_round else 1)

    def is_due(self, seconds_to_end: float) -> bool:
        return bool(self._cap) and self._once_ended(seconds_to_end) >= self._allowance

    def is_spent(self, group: Group, seconds_to_end: float) -> bool:
        """The same on all ranks. If not, what is left is shared out again."""
        own = self._once_ended(seconds_to_end)
        total, rounds = group.all_reduce(np.array([own, self._each_round])).tolist()
        self._allowance = own + (self._left - total) / self._workers
        return bool(self._left - total <= max(_NEAR_ENOUGH * (self._cap or 0), rounds))

    def is_spent_by_loading(self) -> bool:
        """There is nothing to save yet, so the gang need not agree."""
        return bool(self._cap) and sum(self._split()) * self._workers >= self._left

    def longest_quiet(self) -> float:
        """The seconds in which the gang uses a hundredth of the cap."""
        rate = self._rate() * self._workers if self._cap else 0
        return (self._cap or 0) / 100 / rate if rate else math.inf

    def _split(self) -> tuple[float, float]:
        """The dollars so far for time, and for requests."""
        counts = self._counts()
        timed = cost({name: count for name, count in counts.items() if "gb_seconds" in name}, self._prices)
        return timed, cost(counts, self._prices) - timed

    def _rate(self) -> float:
        return self._split()[0] / max(time.monotonic() - self._began, 1e-3)

    def _once_ended(self, seconds_to_end: float) -> float:
        ending = self._rate() * (seconds_to_end + _LAST_SECONDS) + _LAST_ROUNDS * self._each_round + self._last_writes
        return sum(self._split()) + ending
