"""One rank of ``lambdaml run``. The script has a process of its own, so it can be ended, and cannot end us."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from lambdaml.errors import JobError, SyncError
from lambdaml.jobs import verdict
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.output import OutputWriter
from lambdaml.jobs.record import SCRIPT_FILES, Record
from lambdaml.models.user_code import split
from lambdaml.stores.address import PASSWORD_VARIABLE
from lambdaml.sync.gang import COUNTS_FILE, GANG_VARIABLE, PEER_STATUS, RESTART_STATUS, STATE_FILE, Gang
from lambdaml.sync.group import Group
from lambdaml.worker.checkpoints import pack, restore
from lambdaml.worker.invocation import Invocation
from lambdaml.worker.loop import Outcome
from lambdaml.worker.monitor import Monitor

_CAUSE_SECONDS = 10.0  # for the rank that failed first to say why


class Supervisor:
    def __init__(self, record: Record, marker: Marker, group: Group, monitor: Monitor, invocation: Invocation) -> None:
        assert record.spec.script is not None
        self._record, self._marker, self._group, self._monitor = record, marker, group, monitor
        self._invocation, self._script = invocation, record.spec.script
        self._output = OutputWriter(record, marker.generation, group.rank)
        self._counted: Counter[str] = Counter()

    def run(self) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="lambdaml-") as folder:
            gang = self._prepare(folder)
            status = self._attend(self._start(gang), gang)
            written = self._keep_files(Path(folder, "code")) if self._marker.site.function else 0
        if status:
            raise self._failure(status)
        self._monitor.state = "finished"
        place = self._record.store.url_of(self._record.folder + SCRIPT_FILES)
        notes = [f"The files that the script wrote are under {place}, by rank."] * bool(self._group.all_reduce(written))
        return Outcome("succeeded", "The script ended on every rank.", Report(notes=notes))

    def _prepare(self, folder: str) -> Gang:
        """Its collectives also hold the script back until the whole gang is there."""
        record, marker, options = self._record, self._marker, self._marker.options
        if restored := restore(record, marker.generation, self._group, self._monitor.log):
            Path(folder, STATE_FILE).write_bytes(pack(restored.snapshot))
        kept_back = min(self._invocation.lifetime / 8, 15.0)  # for launching the next generation
        return Gang(
            job=record.name,
            store=record.store.url,
            generation=marker.generation,
            rank=self._group.rank,
            workers=marker.workers,
            channel=record.channel(marker),
            prefix=f"{record.messages}{marker.generation}",
            pattern=options.pattern,
            compress=options.compress,
            expires=min(time.time() + self._invocation.time_left() - kept_back, marker.deadline),
            folder=folder,
            restored=restored.name if restored else None,
        )

    def _start(self, gang: Gang) -> "subprocess.Popen[bytes]":
        path, home = self._script.path, self._script.folder
        environment = os.environ | {
            GANG_VARIABLE: msgspec.json.encode(gang).decode(),
            "RANK": str(gang.rank),
            "WORLD_SIZE": str(gang.workers),
            "LOCAL_RANK": str(gang.rank),
            "LOCAL_WORLD_SIZE": str(gang.workers),
        }
        if self._invocation.password:
            environment[PASSWORD_VARIABLE] = self._invocation.password
        if self._marker.site.function:
            home = self._unpack(Path(gang.folder, "code"))
            path = os.path.join(home, split(path)[1])
            environment |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}  # each rank has a machine to itself
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        main = Path(__file__).parents[1] / "_script_main.py"
        command = [sys.executable, "-P", "-u", str(main), path, *self._script.arguments]
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(
                command, cwd=home, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise JobError(f"Cannot start the script in {home}: {error.strerror}. Check that folder.") from None

    def _unpack(self, folder: Path) -> str:
        for files in self._record.code().values():
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        return str(folder)

    def _keep_files(self, folder: Path) -> int:
        """What the script wrote in its folder would vanish with the sandbox."""
        record, count = self._record, 0
        shipped = {name: content for files in record.code().values() for name, content in files.items()}
        for path in (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
            name = path.relative_to(folder).as_posix()
            if name not in shipped or path.read_bytes() != shipped[name]:
                with path.open("rb") as content:
                    record.store.put_stream(f"{record.folder}{SCRIPT_FILES}{self._group.rank}/{name}", content)
                count += 1
        return count

    def _attend(self, process: "subprocess.Popen[bytes]", gang: Gang) -> int:
        self._monitor.state = "running"
        self._monitor.tracer.lap("load")
        self._output.follow(process)
        with process:
            try:
                while process.poll() is None:
                    with suppress(subprocess.TimeoutExpired):
                        return process.wait(0.1)
                    self._output.flush_if_due()
                    self._monitor.tracer.lap("compute")
                    self._count(gang)
                    self._check_time(gang)
                return process.returncode
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # also whatever it left running
                self._output.close()
                self._count(gang)

    def _check_time(self, gang: Gang) -> None:
        monitor, has_expired = self._monitor, time.time() >= gang.expires  # first: --max-time stops, with no restart
        if reason := self._reason_to_stop():
            monitor.verdict = verdict.end(self._record, self._marker, "stopped", reason)
        monitor.check()
        if has_expired:
            raise SyncError(
                "The script reached its time limit. To go on from there, it must call lambdaml.save_state() in time."
            )

    def _reason_to_stop(self) -> str | None:
        if self._monitor.stop_requested:
            return verdict.STOPPED_ON_REQUEST
        if self._monitor.budget.is_due(1.0):
            self._monitor.beat()
            return verdict.OUT_OF_MONEY
        return verdict.OUT_OF_TIME if time.time() >= self._marker.deadline else None

    def _count(self, gang: Gang) -> None:
        with suppress(FileNotFoundError):
            counts = Counter(json.loads(Path(gang.folder, COUNTS_FILE).read_bytes()))
            for name, amount in (counts - self._counted).items():
                self._invocation.meter.add(*name.split(".", 1), amount=amount)  # type: ignore[misc]
            self._counted = counts

    def _failure(self, status: int) -> JobError | SyncError:
        """A SyncError brings a new generation, and a JobError the end."""
        subject = f"The script of rank {self._group.rank}"
        if status == RESTART_STATUS:
            return SyncError(f"{subject} lost its channel, or asked to be started again.")
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return SyncError(f"{subject} was ended by {signal.Signals(-status).name}. Is it out of memory?")
        if status == PEER_STATUS:
            self._monitor.await_verdict(_CAUSE_SECONDS)
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return JobError(f"{subject} {how}. {self._output.last_error}".rstrip())
