"""What ``lambdaml run`` starts on each rank, as the job's record keeps it."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, ClassVar

from lambdaml.errors import InputError
from lambdaml.options import SETTINGS, TEXT, load_class, one_of, option
from lambdaml.runtime.options import JOB, JobOptions
from lambdaml.runtime.task import LOCAL_LIFETIME, Outcome, Task

_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE)
_RESERVED = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|LAMBDAML_GANG")


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(JobOptions):
    compress: str | None = option(
        None, one_of("bf16"), "send large all-reduces as bfloat16 (default: uncompressed)", JOB
    )
    checkpoint_dir: str | None = option(
        None,
        TEXT._replace(metavar="DIR"),
        "the folder where the script saves checkpoints; it is restored on every rank after a restart",
        JOB,
    )
    env: tuple[str, ...] = option(
        (),
        SETTINGS._replace(metavar="KEY=VALUE"),
        "an environment variable for the script; may be repeated",
        JOB,
        resumable=True,
    )

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (setting.partition("=") for setting in self.env)}

    def check(self) -> None:
        super().check()
        for name in self.variables:
            if _SECRET.search(name):
                raise InputError(
                    f"--env {name} looks like a secret, and would be kept in the job's record. Let the script read it "
                    "from Secrets Manager, which `lambdaml deploy --policy` can allow."
                )
            if _RESERVED.fullmatch(name):
                raise InputError(f"--env cannot set {name}, since `lambdaml run` sets it. Leave it out.")
        folder = PureWindowsPath(self.checkpoint_dir or ".")  # it knows the roots and slashes of every system
        if self.on != "local" and (folder.anchor or ".." in folder.parts):
            raise InputError(
                "On Lambda, --checkpoint-dir must lie in the script's working folder. "
                "Give it, and the script, a relative path such as checkpoints."
            )


class ScriptTask(Task, frozen=True, kw_only=True):
    options_class: ClassVar = ScriptOptions
    runs_user_programs: ClassVar = True
    has_output: ClassVar = True
    closes_its_messages: ClassVar = False

    path: str
    arguments: list[str]
    folder: str  # in which a local job runs it

    def run(self, context: Any) -> Outcome:
        outcome: Outcome = load_class("lambdaml.tasks.script.supervisor:Supervisor")(self, context).run()
        return outcome

    def local_lifetime(self, options: JobOptions) -> float:
        """This machine has no time limit, and a restart would lose the work of a script that saves no state."""
        return options.max_time + LOCAL_LIFETIME

    def memory_advice(self, workers: int, needed_megabytes: float) -> str:
        return "Give each worker more memory, or make the script hold less."
