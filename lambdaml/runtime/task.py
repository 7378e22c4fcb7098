"""What the runtime asks of a task."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from lambdaml.runtime.documents import Generation, StopReason
from lambdaml.runtime.options import JobOptions

LOCAL_LIFETIME = 900.0  # as on Lambda


class Outcome(NamedTuple):
    reason: StopReason
    report: Mapping[str, Any] = {}  # rank 0's is kept in the record, and fills the result's fields of the same names
    has_progressed: bool = False  # even without a new checkpoint


class HandOver(Exception):
    """Every rank raises this, once it has saved work that is no checkpoint, to go on in the next generation."""


class Task(Struct, frozen=True, kw_only=True):
    """What a job does. Its fields are fixed when the job is submitted, and are stored in the record.

    What ``resume`` may change belongs in its options instead.
    """

    options_class: ClassVar[type[JobOptions]] = JobOptions
    command_help: ClassVar[str | None] = None  # if set, its registered name is a command that takes its options
    replaces_single_workers: ClassVar[bool] = False  # a worker that dies after ``leave_group`` is replaced alone
    runs_user_programs: ClassVar[bool] = False  # if so, it runs on the function that has the user's packages
    has_output: ClassVar[bool] = False  # whether it writes output for the watching command to print
    closes_its_messages: ClassVar[bool] = True  # if False, the channel is searched for leftovers at the job's end
    channel_keys: ClassVar[tuple[str, ...]] = ()  # the keys that it writes below ``Context.channel_prefix``

    def run(self, context: Any) -> Outcome:
        """One worker's part in one generation. ``context`` is a ``runtime.context.Context``."""
        raise NotImplementedError

    def local_lifetime(self, options: JobOptions) -> float:
        """The default of --lifetime for a local worker."""
        return LOCAL_LIFETIME

    def progress(self, reports: Mapping[int, Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """The running job's report, from the latest of each rank that has one."""
        return reports.get(0)

    def check_inputs(self, job: str) -> None:
        """Raise InputError if what the job reads has changed since it was submitted."""

    def check_resume(self, job: str, ended: Generation, options: Any, changed: Collection[str]) -> list[str]:
        """Raise InputError unless the job can go on with these options. Returns what to tell the user."""
        return []

    def memory_advice(self, workers: int, needed_megabytes: float) -> str:
        """What to do about a worker that ran out of memory, and is known to have needed at least that much."""
        return "Give each worker more memory, or make it hold less."

    def notes(self) -> list[str]:
        """For the result: what was decided for the user when the job was submitted."""
        return []

    def warnings(self) -> list[str]:
        return []
