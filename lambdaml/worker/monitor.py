"""The thread beside a worker: it beats, watches the next rank, and looks out for the verdict."""

import threading
import time
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from lambdaml.errors import LambdaMLError
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.launcher import Launcher
from lambdaml.jobs.liveness import Watch, beat_interval
from lambdaml.jobs.record import Record
from lambdaml.stores.passwords import scrub
from lambdaml.worker.invocation import Invocation

_MOST_LOG_LINES = 500


class Superseded(Exception):
    """This generation has its verdict, so the worker has nothing left to do."""


class Monitor:
    """Each rank watches only the next, in a ring: any death that leaves a survivor is seen, in linear requests."""

    def __init__(self, record: Record, marker: Marker, rank: int, invocation: Invocation, launcher: Launcher) -> None:
        self._record, self._marker, self._rank, self._invocation = record, marker, rank, invocation
        self._watch = Watch(record, marker, launcher)
        self._interval = beat_interval(marker)
        self._tick = min(1.0 if record.is_remote else 0.2, self._interval)
        self._lines: list[str] = []
        self._saved_line: str | None = None
        self._sent: tuple[str, Report | None] = ("loading", None)
        self._last_beat = time.monotonic()
        self._writing = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lambdaml-monitor", daemon=True)
        self.state = "loading"
        self.report: Report | None = None
        self.stop_requested = False
        self.verdict: Marker | None = None

    def check(self) -> None:
        if self.verdict:
            raise Superseded

    def log(self, message: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} {scrub(message)}"
        self._lines = [*self._lines[1 - _MOST_LOG_LINES :], line]
        if self._invocation.on_lambda:
            print(
                f"{self._record.name} generation {self._marker.generation} rank {self._rank}: {line}",
                flush=True,
            )

    def beat(self) -> None:
        with self._writing:
            state, report = sent = self.state, self.report
            beat = replace(self._invocation.heartbeat(self._rank), state=state, report=report)
            self._record.beat(self._marker.generation, beat)
            self._sent, self._last_beat = sent, time.monotonic()

    def save_log(self) -> None:
        with self._writing:
            if (lines := self._lines) and lines[-1] is not self._saved_line:
                key = self._record.rank_key(self._marker.generation, self._rank, "log")
                self._record.store.put(key, "\n".join(lines).encode(errors="replace"))
                self._saved_line = lines[-1]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self.verdict and not self._closing.wait(self._tick):
            with suppress(LambdaMLError):  # if the store stays away, our silence tells the others
                self._look_and_beat()

    def _look_and_beat(self) -> None:
        record, marker = self._record, self._marker
        self.verdict = record.marker(marker.generation + 1)
        if self.verdict:
            return
        is_due = time.monotonic() - self._last_beat >= self._interval - self._tick / 2
        if is_due or (self._rank == 0 and (self.state, self.report) != self._sent):
            self.beat()
        if is_due:
            self.save_log()
        if self._rank == 0 and not self.stop_requested:
            self.stop_requested = record.stop_requested(marker)
        if is_due or not record.is_remote:
            self.verdict = self._watch.look({(self._rank + 1) % marker.workers} - {self._rank})
