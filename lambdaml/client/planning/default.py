"""The default number of workers. It takes nominal speeds and no timings, so the same data always gives the same."""

from collections.abc import Iterator

from lambdaml.algorithms import ALGORITHMS
from lambdaml.client.planning.forecast import Demand, SetUp, forecast
from lambdaml.client.planning.rounds import service_of
from lambdaml.data.files import Files
from lambdaml.data.footprint import footprint
from lambdaml.data.source import Source
from lambdaml.errors import InputError
from lambdaml.jobs.checking import check_for_workers, chosen
from lambdaml.jobs.options import Options
from lambdaml.jobs.prices import TABLE, load_overrides
from lambdaml.models import family_of

TYPICAL_ROUNDS = {"newton": 8, "lbfgs": 50, "admm": 60, "lloyd": 30}
DEFAULT_EPOCHS = 10

_MOST_CONSIDERED = 256
_NEARLY = 1.15
_NETWORK_WEIGHTS = 400_000


def worker_counts(options: Options, fewest: int, most: int) -> Iterator[int]:
    """The powers of two and the two ends, where the algorithm can run on so many."""
    most = max(fewest, min(most, _MOST_CONSIDERED))
    for workers in sorted({fewest, most, *(1 << power for power in range(14) if fewest < 1 << power < most)}):
        try:
            check_for_workers(options, workers)
        except InputError:
            continue
        yield workers


def default_workers(
    options: Options, files: Files, sources: list[Source], memory: int | None, fewest: int, most: int
) -> int:
    """The fewest that are nearly the fastest. ``memory`` is None on this machine."""
    table, channel = TABLE | load_overrides(), service_of(options.channel or options.store or ".")
    demand = _nominal_demand(options, files, sources, table)
    # Any upload takes as long for every number of workers.
    times = {
        workers: forecast(demand, SetUp(workers, memory, channel), table, is_data_local=not memory).total_seconds
        for workers in worker_counts(options, fewest, most)
    }
    return min(
        (workers for workers, seconds in times.items() if seconds <= _NEARLY * min(times.values())), default=fewest
    )


def _nominal_demand(options: Options, files: Files, sources: list[Source], table: dict[str, float]) -> Demand:
    (rows, features, size), name = footprint(files, sources[0]), chosen(options)
    name = name if name != "auto" else "newton" if features <= 200 else "lbfgs"
    pass_seconds, values = size / table["nominal.pass_bytes_per_second"], features + 1
    if family_of(options.model) == "network":
        pass_seconds, values = rows * table["nominal.network_seconds_per_row"], _NETWORK_WEIGHTS
    elif name in ("newton", "admm", "lloyd"):
        pass_seconds *= 2 + (options.clusters or min(features, 1000)) / 25
        values *= options.clusters or (features // 2 + 1 if name == "newton" else 1)
    file_bytes = sum(source.size for source in sources)
    return Demand(
        options=options,
        algorithm=name,
        rows=rows,
        features=features,
        file_bytes=file_bytes,
        parsed_bytes=size,
        parse_seconds=file_bytes / table[f"nominal.{'pass' if sources[0].arrays else 'parse'}_bytes_per_second"],
        pass_seconds=pass_seconds,
        passes=options.epochs or DEFAULT_EPOCHS if "epochs" in ALGORITHMS[name].options else TYPICAL_ROUNDS[name],
        values=values,
    )
