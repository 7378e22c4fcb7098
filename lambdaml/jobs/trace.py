"""What each worker notes about its time and its model, for ``report``."""

from msgspec import Struct

from lambdaml.formats import RECORD_FORMAT

TRACE = "trace.json"
PHASES = ("load", "compute", "wait", "save")


class Span(Struct, array_like=True):
    start: float
    end: float
    seconds: list[float]  # in each of the phases


class Point(Struct, omit_defaults=True):
    time: float
    round: int
    epoch: int
    objective: float | None
    tallies: dict[str, list[float]] = {}  # on a sample of each part of this worker's shard


class Trace(Struct, kw_only=True):
    format: int = RECORD_FORMAT
    spans: list[Span] = []
    points: list[Point] = []
