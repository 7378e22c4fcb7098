"""Workers as local processes."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from lambdaml.errors import JobError
from lambdaml.jobs.documents import Heartbeat, Marker
from lambdaml.jobs.launcher import Launcher, reference_event
from lambdaml.jobs.record import Record
from lambdaml.stores.address import PASSWORD_VARIABLE

DEFAULT_LIFETIME = 900.0
BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_EXIT_SECONDS = 5.0


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def this_machine() -> str:
    """Process ids mean the same wherever this is the same."""
    with suppress(OSError):
        return f"{platform.node()} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()


def _is_gone(pid: int) -> bool:
    if os.name != "posix":
        return False  # there, os.kill would end the process
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except ProcessLookupError:
        return True
    except OSError:
        return False


class _Child(NamedTuple):
    generation: int
    rank: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]


class ProcessLauncher(Launcher):
    patience = 3.0

    def __init__(self, password: str | None) -> None:
        self._password = password
        self._children: list[_Child] = []
        self._claimed: set[int | None] = set()  # process ids that are past starting

    def launch(self, record: Record, marker: Marker, ranks: Sequence[int]) -> None:
        threads = str(max(1, count_cores() // marker.workers))
        environment = dict.fromkeys(BLAS_VARIABLES, threads) | os.environ
        if self._password:
            environment[PASSWORD_VARIABLE] = self._password
        # A script that saves no state must not be cut short where nothing forces that.
        default_lifetime = marker.options.max_time + DEFAULT_LIFETIME if record.spec.script else DEFAULT_LIFETIME
        self._forget_exited(before=marker.generation)
        starting = {
            c.rank
            for c in self._children
            if c.generation == marker.generation and c.process.poll() is None and c.process.pid not in self._claimed
        }
        for rank in (rank for rank in ranks if rank not in starting):
            expires = time.time() + (marker.options.lifetime or default_lifetime)
            event = json.dumps(reference_event(record, marker, rank))
            # Run by path and with -P, so that neither a file in the user's folder nor another copy is imported.
            command = [
                sys.executable,
                "-P",
                str(Path(__file__).parents[1] / "_local_worker.py"),
                event,
                repr(expires),
            ]
            try:
                output = tempfile.TemporaryFile()  # noqa: SIM115
                # Its own session: Ctrl-C reaches only the command, which then stops the job in good order.
                process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise JobError(f"Cannot start rank {rank}: {error.strerror}. Use fewer --workers.") from None
            self._children.append(_Child(marker.generation, rank, process, output))

    def known_death(self, generation: int, rank: int, beat: Heartbeat | None) -> str | None:
        self._claimed.add(beat.pid if beat else None)
        for child in self._children:
            mine = child.process.pid == beat.pid if beat else (child.generation, child.rank) == (generation, rank)
            if mine and (status := child.process.poll()):
                child.output.seek(max(0, child.output.seek(0, os.SEEK_END) - 1000))
                said = child.output.read().decode(errors="replace").strip().splitlines()
                how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                return f"{how} ({said[-1]})" if said else how
        if beat and beat.pid and beat.machine == this_machine() and _is_gone(beat.pid):
            return "was killed"
        return None

    def wait_for_exits(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in self._children:
            try:
                child.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
            child.output.close()
        self._children = []

    def _forget_exited(self, before: int) -> None:
        for child in [c for c in self._children if c.generation < before and c.process.poll() is not None]:
            child.output.close()
            self._children.remove(child)
