"""Where a job is to run."""

import math

from lambdaml.client.watch import Observer
from lambdaml.data.files import Files
from lambdaml.data.source import Source
from lambdaml.extras import check_installed
from lambdaml.jobs.documents import Site
from lambdaml.jobs.options import Options
from lambdaml.jobs.processes import count_cores
from lambdaml.stores import DurableStore

_BYTES_PER_LOCAL_WORKER = 8 << 20  # less is parsed in the time that a process takes to start


class Target:
    """This machine."""

    site = Site()
    store: str | None = ".lambdaml"
    channel: str | None = None

    def check(self, options: Options, password: str | None, observer: Observer) -> None:
        """Refuse options that cannot work here."""

    def check_torch(self, subject: str) -> None:
        check_installed("torch", subject)

    def count_workers(self, options: Options, files: Files, sources: list[Source]) -> int:
        """The number of workers, which is refused if it cannot work here."""
        return options.workers or min(count_cores(), math.ceil(sources[0].size / _BYTES_PER_LOCAL_WORKER))

    def bring(self, source: Source, store: DurableStore, folder: str, observer: Observer) -> Source:
        """The source, in a place where the workers can read it."""
        return source
