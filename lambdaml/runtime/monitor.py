"""The thread beside a worker: it writes heartbeats, watches the next rank, and looks out for the next generation."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from msgspec.structs import replace

from lambdaml.errors import LambdaMLError
from lambdaml.runtime.deadlines import Budget
from lambdaml.runtime.documents import DONE, MAX_COST, VACANT, Generation, Heartbeat, StopReason
from lambdaml.runtime.generations import end_job
from lambdaml.runtime.invocation import Invocation
from lambdaml.runtime.launchers import Launcher
from lambdaml.runtime.liveness import Watch, beat_interval
from lambdaml.runtime.record import Record
from lambdaml.runtime.trace import TRACE, Tracer
from lambdaml.stores.address import scrub

_MOST_LOG_LINES = 500
_TRACE_SECONDS = 20.0


class Superseded(Exception):
    """This generation has ended, or another worker has this rank, so the worker has nothing left to do."""


class Monitor:
    """Each rank watches only the next, in a ring: any death that leaves a survivor is seen, in linear requests.

    Only its own methods change it. Tasks reach those through ``Context``.
    """

    def __init__(
        self, record: Record, generation: Generation, rank: int, invocation: Invocation, launcher: Launcher
    ) -> None:
        self._record, self._generation, self._rank, self._invocation = record, generation, rank, invocation
        self._watch = Watch(record, generation, launcher, can_launch=invocation.can_launch)
        self._interval = beat_interval(generation)
        self._tick = min(1.0 if record.is_remote else 0.2, self._interval)
        self._lines: list[str] = []
        self._saved_line: str | None = None
        self._sent = invocation.heartbeat(rank)  # the last heartbeat that was written
        self._logged_faults: set[tuple[str, type]] = set()
        # Saving the log and checking on other ranks fall due with the regular heartbeat. Extra ones, which report
        # progress, do not move this time.
        self._last_regular_beat = time.monotonic()
        self._writing = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lambdaml-monitor", daemon=True)
        self.budget = Budget(record, generation, self._counts)
        self.tracer = Tracer(invocation.started_at)
        self._trace_saved = time.monotonic()
        self.phase = "loading"
        self._report: dict[str, Any] | None = None
        self.is_stop_requested = False
        self.next_generation: Generation | None = None
        self._on_late_start: Callable[[int], None] | None = None
        self.is_replaceable = False
        self._tries = 0
        self._inherited: dict[str, float] = {}  # what this rank's earlier workers used
        self._key_prefix = ""  # in the keys of a worker that took the rank over
        self._began = time.monotonic()
        self._has_lost_rank = False

    def claim(self) -> bool:
        """Take the rank, if it is new or vacant."""
        record, number, beat = self._record, self._generation.number, self._invocation.heartbeat(self._rank)
        if record.claim(number, beat):
            return True
        if not record.task.replaces_single_workers:
            return False
        old = record.heartbeats(number, [self._rank]).get(self._rank)
        if old is None or old.state != VACANT:
            return False
        self.is_replaceable, self._tries, self._inherited, self._report = True, old.tries, old.counts, old.report
        self._key_prefix = f"{beat.time:.3f}."
        self.log(f"Takes the rank over. {old.reason}")
        self._sent = self._heartbeat()
        return record.swap_beat(number, self._sent, lambda stored: stored == old) is not None

    def on_late_start(self, callback: Callable[[int], None]) -> None:
        """If the next rank is late to start, ``callback`` is called once with that rank."""
        self._on_late_start = callback

    def set_phase(self, phase: str) -> None:
        self.phase = phase

    def set_report(self, report: dict[str, Any]) -> None:
        self._report = report

    def allow_replacement(self) -> None:
        self.is_replaceable = True

    def note_progress(self) -> None:
        """Workers that are replaced again and again with no progress in between fail the job."""
        self._tries = 0

    def end_job(self, reason: StopReason, report: Mapping[str, Any] | None = None) -> None:
        self.next_generation = end_job(self._record, self._generation, reason, report)

    def leave(self) -> None:
        """Tell the others that this rank needs no worker any more. Call it after the thread has ended."""
        self.phase = DONE
        self.save_log()
        self.beat()

    def vacate(self, reason: str) -> Generation | None:
        """Give the rank to a new worker. Call it after the thread has ended."""
        self.save_log()
        return self._watch.replacements.replace_worker(self.beat(), reason)

    def await_next_generation(self, seconds: float) -> None:
        if self.next_generation is None:
            self.next_generation = self._record.generation(self._generation.number + 1, seconds, seconds)
        self.check()

    def check(self) -> None:
        if self.next_generation or self._has_lost_rank:
            raise Superseded

    def log(self, message: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} {scrub(message)}"
        self._lines = [*self._lines[1 - _MOST_LOG_LINES :], line]
        if self._invocation.on_lambda:
            print(f"{self._record.name} generation {self._generation.number} rank {self._rank}: {line}", flush=True)

    def beat(self) -> Heartbeat:
        with self._writing:
            return self._send(self._heartbeat())

    def _send(self, beat: Heartbeat) -> Heartbeat:
        record, number = self._record, self._generation.number
        if not self._record.task.replaces_single_workers:
            record.beat(number, beat)
        elif not record.swap_beat(number, beat, lambda old: old.token == beat.token and old.state != VACANT):
            self._has_lost_rank = True
        self._sent = beat
        return beat

    def _counts(self) -> dict[str, float]:
        counts: Any = Counter(self._invocation.counts())
        counts.update(self._inherited)
        return dict(counts)

    def _heartbeat(self) -> Heartbeat:
        return replace(
            self._invocation.heartbeat(self._rank),
            state=self.phase,
            report=self._report,
            counts=self._counts(),
            replaceable=self.is_replaceable,
            tries=self._tries,
        )

    def save_log(self) -> None:
        with self._writing:
            if (lines := self._lines) and lines[-1] is not self._saved_line:
                key = self._record.rank_key(self._generation.number, self._rank, f"{self._key_prefix}log")
                self._record.store.put(key, "\n".join(lines).encode(errors="replace"))
                self._saved_line = lines[-1]

    def save_trace(self) -> None:
        self._trace_saved = time.monotonic()
        with suppress(LambdaMLError):  # a report is not worth a failure
            key = self._record.rank_key(self._generation.number, self._rank, self._key_prefix + TRACE)
            self._record.store.put(key, self.tracer.encode())

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not (self.next_generation or self._has_lost_rank) and not self._closing.wait(self._tick):
            self._attempt(self._read_next_generation)
            self._attempt(self._check_budget)
            is_due = time.monotonic() - self._last_regular_beat >= self._interval - self._tick / 2
            self._attempt(self._keep_beating if is_due else self._send_progress)
            if is_due:
                self._attempt(self.save_log)
            if time.monotonic() - self._trace_saved >= _TRACE_SECONDS:
                self._attempt(self.save_trace)
            self._attempt(self._read_stop_request)
            self._attempt(self._watch_next_rank, is_due)

    def _attempt(self, duty: Callable[..., None], *arguments: object) -> None:
        """A duty that fails must not stop the others, least of all the heartbeat. Each fault is logged once."""
        if self.next_generation or self._closing.is_set():
            return
        try:
            duty(*arguments)
        except LambdaMLError:
            pass  # if the store stays unavailable, the others notice the missing heartbeats
        except BaseException as error:  # even SystemExit, which would end this thread without a word
            if (fault := (duty.__name__, type(error))) not in self._logged_faults:
                self._logged_faults.add(fault)
                with suppress(Exception):  # the log may be what fails
                    details = traceback.format_exc().rstrip()
                    self.log(f"The heartbeat thread met an unexpected error, and goes on.\n{details}")

    def _read_next_generation(self) -> None:
        self.next_generation = self._record.generation(self._generation.number + 1) or self.next_generation

    def _check_budget(self) -> None:
        if self.phase == "loading" and not self.is_replaceable and self.budget.is_spent_by_loading():
            self.beat()
            self.end_job(replace(MAX_COST, text=f"{MAX_COST.text} It was still loading."))

    def _keep_beating(self) -> None:
        try:
            self.beat()
        except LambdaMLError:
            raise
        except BaseException:
            # A new heartbeat could not be made. The last one, with a new time, shows life just as well.
            with self._writing:
                self._send(replace(self._sent, time=time.time()))
            self._last_regular_beat = time.monotonic()
            raise
        self._last_regular_beat = time.monotonic()

    def _send_progress(self) -> None:
        if self._rank == 0 and (self.phase, self._report) != (self._sent.state, self._sent.report):
            self.beat()

    def _read_stop_request(self) -> None:
        if (self._rank == 0 or self.is_replaceable) and not self.is_stop_requested:
            self.is_stop_requested = self._record.stop_requested(self._generation)

    def _watch_next_rank(self, is_due: bool) -> None:
        generation = self._generation
        should_look = generation.workers > 1 and (is_due or not self._record.is_remote)
        following = ((self._rank + step) % generation.workers for step in range(1, generation.workers))
        ranks = [*islice((rank for rank in following if not self._watch.is_done(rank)), 1)] if should_look else []
        self.next_generation = self._watch.check(ranks) or self.next_generation
        grace = min(generation.options.worker_timeout, generation.options.start_timeout / 2)
        if self._on_late_start and ranks and not self._watch.beats and time.monotonic() - self._began > grace:
            on_late_start, self._on_late_start = self._on_late_start, None
            on_late_start(ranks[0])
