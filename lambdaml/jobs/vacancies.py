"""Replacing one worker of an asynchronous job, while the others go on."""

import time
from contextlib import suppress

from msgspec.structs import replace

from lambdaml.errors import LambdaMLError, StoreUnavailable
from lambdaml.jobs import verdict
from lambdaml.jobs.documents import VACANT, Heartbeat, Marker
from lambdaml.jobs.launcher import Launcher
from lambdaml.jobs.record import Record


class Vacancies:
    """One observer's part in keeping a generation's ranks filled. Without a launcher, it only declares them vacant."""

    def __init__(self, record: Record, marker: Marker, launcher: Launcher | None) -> None:
        self._record, self._marker, self._launcher = record, marker, launcher
        self._launches: dict[tuple[int, str], int] = {}

    def declare(self, beat: Heartbeat, reason: str) -> Marker | None:
        """Take the rank from this worker and launch another, or fail the job if the rank has had its tries."""
        record, marker = self._record, self._marker
        if beat.tries + 1 >= verdict.MOST_STALLS:
            reason = f"{beat.tries + 1} workers in a row made no progress. The last: {reason}"
            return verdict.end(record, marker, "failed", reason)
        vacancy = replace(beat, state=VACANT, time=time.time(), reason=reason, tries=beat.tries + 1)
        try:
            if record.swap_beat(marker.generation, vacancy, lambda standing: standing == beat):
                self._launch(beat.rank)
        except StoreUnavailable:  # in a folder, it froze while holding its heartbeat's lock
            return verdict.go_on(record, marker, reason)
        return None

    def attend(self, beat: Heartbeat, seconds: float) -> Marker | None:
        """For a rank that has been vacant that long: launch it again, ever less often, and in the end give up."""
        if seconds > (limit := self._marker.options.start_timeout):
            reason = f"Rank {beat.rank} did not start within {limit:g} s, so its shard has no worker. {beat.reason}"
            return verdict.end(self._record, self._marker, "failed", reason)
        launches = self._launches.get((beat.rank, beat.token), 0)
        if self._launcher and seconds > self._launcher.patience * 2**launches:
            self._launches[beat.rank, beat.token] = launches + 1
            self._launch(beat.rank)
        return None

    def _launch(self, rank: int) -> None:
        if self._launcher:
            with suppress(LambdaMLError):  # every observer of the vacancy tries again
                self._launcher.launch(self._record, self._marker, [rank])
