"""Where a job is to run."""

import math

from lambdaml.data.source import Source
from lambdaml.jobs.documents import Site
from lambdaml.jobs.options import Options
from lambdaml.jobs.processes import count_cores

DEFAULT_STORE = ".lambdaml"
_BYTES_PER_LOCAL_WORKER = 8 << 20  # less is parsed in the time that a process takes to start


class Target:
    """This machine."""

    site = Site()
    store = DEFAULT_STORE
    channel: str | None = None
    needs_upload = False

    def check(self, options: Options, password: str | None) -> None:
        """Refuse options that cannot work here."""

    def count_workers(self, options: Options, train: Source, test: Source | None) -> int:
        """The number of workers, which is refused if it cannot work here."""
        return options.workers or min(count_cores(), math.ceil(train.size / _BYTES_PER_LOCAL_WORKER))
