"""Where a job is to run."""

from lambdaml.client.watch import Observer
from lambdaml.data.files import Files
from lambdaml.data.source import Source
from lambdaml.extras import check_installed
from lambdaml.jobs.documents import Site
from lambdaml.jobs.options import Options
from lambdaml.jobs.processes import count_cores
from lambdaml.models import family_of
from lambdaml.stores import DurableStore

_TINY_BYTES = 1 << 20  # parsed in less time than it would take to think about it


def implied_workers(options: Options) -> int | None:
    """A matrix, or a list of local steps, has an entry for each."""
    lists = [each for each in (options.topology, options.local_steps) if isinstance(each, tuple)]
    return options.workers or (len(lists[0]) if lists else None)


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
        if implied_workers(options) or (sources[0].size < _TINY_BYTES and family_of(options.model) != "network"):
            return implied_workers(options) or 1
        from lambdaml.client.planning.default import default_workers  # imports NumPy

        return default_workers(options, files, sources, None, 1, count_cores())

    def concurrency(self) -> int:
        """How many workers can run at once."""
        return count_cores()

    def bring(self, source: Source, store: DurableStore, folder: str, observer: Observer) -> Source:
        """The source, in a place where the workers can read it."""
        return source
