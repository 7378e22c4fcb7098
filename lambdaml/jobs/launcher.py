"""Starting a generation's workers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from lambdaml.jobs.documents import VACANT, Heartbeat, Marker
from lambdaml.jobs.record import Record

REFERENCE_KEY = "job_ref"


def reference_event(record: Record, marker: Marker, rank: int) -> dict[str, Any]:
    """All that a worker is told. The rest it reads from the record."""
    job = {"store": record.store.url, "name": record.name, "run": record.spec.run}
    return {REFERENCE_KEY: job, "generation": marker.generation, "rank": rank}


class Launcher(ABC):
    patience: float  # how long a start may take before the rank is started again

    @abstractmethod
    def launch(self, record: Record, marker: Marker, ranks: Sequence[int]) -> None:
        """Ask for these ranks to be started. Only their claims show that they were."""

    def known_death(self, generation: int, rank: int, beat: Heartbeat | None) -> str | None:
        """How a worker ended, where that is known sooner than its silence would tell."""
        return None

    def wait_for_exits(self) -> None:  # noqa: B027
        """Once the job has ended, see that none of the workers that this launcher started is left."""


class Starter:
    """Launches a generation's unclaimed ranks, again and again but ever less often, until all have claimed."""

    def __init__(
        self, record: Record, marker: Marker, launcher: Launcher, delay: float, ranks: Sequence[int] = ()
    ) -> None:
        self._record, self._marker, self._launcher = record, marker, launcher
        self.unclaimed = list(ranks or range(marker.workers))
        # A large gang takes longer to start.
        self._pause = launcher.patience * (1 + marker.workers / 50)
        self._due = time.monotonic() + delay * self._pause

    def poll(self) -> None:
        claimed = self._record.heartbeats(self._marker.generation, self.unclaimed)
        self.unclaimed = [rank for rank in self.unclaimed if rank not in claimed or claimed[rank].state == VACANT]
        if self.unclaimed and time.monotonic() >= self._due:
            try:
                self._launcher.launch(self._record, self._marker, self.unclaimed)
            finally:
                self._due = time.monotonic() + self._pause
                self._pause *= 2

    def see_through(self, seconds: float) -> None:
        """Poll until all ranks have claimed, the generation has a verdict, or the time is up."""
        deadline = time.monotonic() + seconds
        self._due = min(self._due, deadline - 0.2 * seconds)  # sooner than planned is better than never
        self.poll()
        while self.unclaimed and time.monotonic() < deadline:
            time.sleep(0.25 if self._record.is_remote else 0.02)
            if self._record.marker(self._marker.generation + 1):
                return
            self.poll()
