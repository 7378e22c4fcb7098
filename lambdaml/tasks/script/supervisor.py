"""One rank of ``lambdaml run``. The script runs in its own process, so its crash does not end the worker.

A supervisor asks all the others for an all-reduce of their status when its script has ended, its checkpoint folder has
changed, or time is up. So they save and end together, and at other times they cost the channel nothing.
"""

import math
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lambdaml import tensor_file
from lambdaml.errors import JobError, SyncError
from lambdaml.runtime.context import Context
from lambdaml.runtime.documents import MAX_COST, MAX_TIME, REQUESTED, StopReason
from lambdaml.runtime.record import SCRIPT_FILES
from lambdaml.runtime.task import Outcome
from lambdaml.sync.script_environment import (
    LOST_CHANNEL_FILE,
    PEER_STATUS,
    RESTART_STATUS,
    STATE_FILE,
    WARNING_ENDING,
    ScriptEnvironment,
)
from lambdaml.tasks.script.checkpoint_folder import LocalFolder, SavedFolder
from lambdaml.tasks.script.child import Child
from lambdaml.tasks.script.task import ScriptTask
from lambdaml.tasks.script.watching import list_files

_CAUSE_SECONDS = 10.0  # for the rank that failed first to say why
# Upper bounds. With a short --lifetime, each is cut to an eighth of it.
_GRACE_SECONDS, _SAVING_SECONDS, _LAUNCH_SECONDS = 20.0, 40.0, 15.0
_COSTLY_GRACE_SECONDS = 2.0  # under --max-cost
_SETTLING_SECONDS = 3.0
_STOPS = (None, MAX_COST, MAX_TIME, REQUESTED)
_ORDERLY_STATUSES = (0, RESTART_STATUS, 128 + signal.SIGTERM)
_ENDED = StopReason("script-ended", "succeeded", "The script ended on every rank.")


class _Status(NamedTuple):
    """One rank's, or the maximum of each field over all ranks."""

    is_running: bool
    has_failed_collective: bool
    stop: int  # a place in _STOPS
    has_expired: bool
    restarting_rank: int  # or -1
    rank_without_channel: int  # a restarting rank that has lost its channel, or -1
    wants_saving: bool

    @property
    def has_succeeded(self) -> bool:
        return not self.is_running and not self.has_failed_collective and self.restarting_rank < 0

    @property
    def ends_generation(self) -> bool:
        return bool(self.has_succeeded or self.stop or self.has_expired or self.restarting_rank >= 0)


class Supervisor:
    def __init__(self, script: ScriptTask, context: Context) -> None:
        self._script, self._context, self._invocation = script, context, context.invocation
        self._record, self._generation, self._group = context.record, context.generation, context.group
        self._is_in_sandbox = self._generation.site.has_sandboxes
        self._folder: LocalFolder | None = None
        self._exchanges, self._next_look, self._next_saving = 0, 0.0, 0.0

    def run(self) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="lambdaml-") as folder, self._working_folder() as home:
            env = self._prepare(folder, home)
            self._context.set_phase("running")
            self._context.announce()  # `stop` gives no time to workers that are still loading
            with Child(self._script, self._context, env, home) as child:
                if shared := self._follow(child, env):
                    self._end(child, shared)
            is_hand_over = bool(shared and shared.has_expired and shared.is_running and not shared.stop)
            written = self._keep_files(home) if self._is_in_sandbox and not is_hand_over else 0
            warnings = [path.read_text("utf-8") for path in sorted(Path(folder).glob(f"*{WARNING_ENDING}"))]
        if shared is None:
            raise self._failure(child)
        self._context.set_phase("finished")
        report = {"notes": self._notes(self._group.all_reduce(written)), "warnings": warnings}
        if shared.has_succeeded:
            return Outcome(_ENDED, report)
        if reason := _STOPS[shared.stop]:
            return Outcome(reason, report)
        if shared.rank_without_channel >= 0:
            raise SyncError(f"The script of rank {shared.rank_without_channel} lost its channel.")
        if shared.restarting_rank >= 0:
            raise SyncError(
                f"The script of rank {shared.restarting_rank} asked for a restart, with exit status {RESTART_STATUS}."
            )
        raise SyncError(
            "The script reached its time limit. Its next start has only what it has saved, "
            "in a --checkpoint-dir or with lambdaml.save_state()."
        )

    def _prepare(self, folder: str, home: Path) -> ScriptEnvironment:
        """Wait until every rank has a worker, and give the script what it last saved."""
        record, generation, options = self._record, self._generation, self._context.options
        if generation.number == 1:
            self._group.barrier()  # in later generations, the collectives of ``restore`` wait for every rank
        if restored := self._context.restore():
            Path(folder, STATE_FILE).write_bytes(tensor_file.pack(restored.checkpoint.arrays, b""))
        reserve = self._share_of_life(_LAUNCH_SECONDS) + self._share_of_life(_GRACE_SECONDS)
        if options.checkpoint_dir:
            kind = SavedFolder if self._is_in_sandbox else LocalFolder
            self._folder = kind(home / options.checkpoint_dir, self._context)
            self._folder.restore()
            reserve += self._share_of_life(_SAVING_SECONDS)
        return ScriptEnvironment(
            job=record.name,
            store=record.store.url,
            generation=generation.number,
            rank=self._group.rank,
            workers=generation.workers,
            channel=record.channel(generation),
            prefix=self._context.channel_prefix,
            generation_folder=record.generation_folder(generation.number),
            pattern=options.pattern,
            compress=options.compress,
            expires=min(time.time() + self._invocation.time_left() - reserve, generation.deadline),
            folder=folder,
            restored=restored.name if restored else None,
        )

    def _share_of_life(self, most: float) -> float:
        return min(self._invocation.lifetime / 8, most)

    def _follow(self, child: Child, env: ScriptEnvironment) -> _Status | None:
        """Wait until the ranks agree to end. None if this rank's script has failed, which needs no agreement."""
        has_shared_exit, cause_deadline = False, math.inf
        while (exit_status := child.wait(0.1)) in (None, 0, RESTART_STATUS, PEER_STATUS):
            own = self._own_status(child, env)
            if own.has_failed_collective:
                # Probably another rank's script has ended first. Its supervisor may fail the job, or ask for a restart.
                cause_deadline = min(cause_deadline, time.monotonic() + _CAUSE_SECONDS)
                if time.monotonic() > cause_deadline:
                    break
            has_just_exited = exit_status is not None and not has_shared_exit
            if has_just_exited or own.stop or own.has_expired or own.wants_saving:
                self._request_exchange()
            elif not self._is_exchange_requested():
                continue
            shared, has_shared_exit = self._exchange(own), exit_status is not None
            if shared.ends_generation:
                return shared
            if shared.wants_saving and self._folder and not shared.has_failed_collective:
                started = time.monotonic()
                is_saved = self._folder.save(child.pid)
                # However often the script writes, at most half of the time goes into uploads.
                self._next_saving = time.monotonic() + max(time.monotonic() - started, 1.0 if is_saved else 0.1)
        return None

    def _own_status(self, child: Child, env: ScriptEnvironment) -> _Status:
        has_expired = time.time() >= env.expires  # first, so that --max-time stops the job, with no restart
        reason = self._context.should_stop_alone(seconds_to_end=1.0 + _COSTLY_GRACE_SECONDS)
        is_restarting = child.status == RESTART_STATUS
        has_lost_channel = is_restarting and Path(env.folder, LOST_CHANNEL_FILE).exists()
        return _Status(
            is_running=child.status is None,
            has_failed_collective=child.status == PEER_STATUS,
            stop=_STOPS.index(reason),
            has_expired=has_expired,
            restarting_rank=self._group.rank if is_restarting else -1,
            rank_without_channel=self._group.rank if has_lost_channel else -1,
            wants_saving=self._wants_saving(child),
        )

    def _wants_saving(self, child: Child) -> bool:
        if self._folder is None or (started := time.monotonic()) < self._next_saving:
            return False
        wants_saving = self._folder.wants_saving(child.pid)
        self._next_saving = started + 20 * (time.monotonic() - started)  # a folder may hold many files
        return wants_saving

    def _request_key(self) -> str:
        return f"{self._record.generation_folder(self._generation.number)}exchange-{self._exchanges}"

    def _request_exchange(self) -> None:
        if self._group.workers > 1:
            self._record.store.put(self._request_key(), b"")

    def _is_exchange_requested(self) -> bool:
        if self._group.workers == 1 or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + (1.0 if self._record.is_remote else 0.0)  # S3 bills each request
        return self._record.store.get(self._request_key()) is not None

    def _exchange(self, own: _Status) -> _Status:
        shared = _Status(*self._group.all_reduce([*map(int, own)], "max").tolist())
        if self._group.rank == 0 and self._group.workers > 1:
            self._record.store.delete([self._request_key()])
        self._exchanges += 1
        return shared

    def _end(self, child: Child, shared: _Status) -> None:
        """The folder is saved before the signal too, since a script that it kills may be in the middle of a file."""
        if self._folder and shared.is_running and not shared.has_failed_collective:
            deadline = time.monotonic() + self._share_of_life(_SETTLING_SECONDS)
            while not self._folder.save(child.pid, is_trusted=child.status in (None, *_ORDERLY_STATUSES)):
                if not self._group.all_reduce(time.monotonic() < deadline, "min"):
                    break
                child.wait(0.1)
        grace = _COSTLY_GRACE_SECONDS if _STOPS[shared.stop] is MAX_COST else _GRACE_SECONDS
        child.terminate(self._share_of_life(grace))
        if self._folder:  # now a status of None means that it was killed
            self._folder.save(None, is_trusted=child.status in _ORDERLY_STATUSES)

    @contextmanager
    def _working_folder(self) -> Iterator[Path]:
        """In a sandbox it has the same path at every start, since frameworks keep that in their checkpoints."""
        if not self._is_in_sandbox:
            yield Path(self._script.folder)
            return
        folder = Path(tempfile.gettempdir(), "lambdaml-script")
        shutil.rmtree(folder, ignore_errors=True)  # a warm sandbox may have that of a worker which was killed
        try:
            for name, content in self._shipped.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @cached_property
    def _shipped(self) -> dict[str, bytes]:
        return {name: content for files in self._record.code().values() for name, content in files.items()}

    def _keep_files(self, home: Path) -> int:
        """Copy the other files that the script wrote to the store, since they vanish with Lambda's sandbox."""
        record, shipped, count = self._record, self._shipped, 0
        for name in list_files(home):
            if (home / name).is_dir() or (self._folder and (home / name).is_relative_to(self._folder.path)):
                continue
            if name not in shipped or (home / name).read_bytes() != shipped[name]:
                with (home / name).open("rb") as content:
                    record.store.put_stream(f"{record.folder}{SCRIPT_FILES}{self._group.rank}/{name}", content)
                count += 1
        return count

    def _notes(self, written: int) -> list[str]:
        record = self._record
        place = record.store.url_of(record.folder + SCRIPT_FILES)
        if not (written or isinstance(self._folder, SavedFolder)):
            return []
        return [f"The files that the script wrote are under {place}. `lambdaml download {record.name}` fetches them."]

    def _failure(self, child: Child) -> JobError | SyncError:
        """A SyncError starts a new generation. A JobError ends the job."""
        subject, status = f"The script of rank {self._group.rank}", child.status or 0
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return SyncError(f"{subject} was ended by {signal.Signals(-status).name}. Is it out of memory?")
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return JobError(f"{subject} {how}. {child.last_error}".rstrip())
