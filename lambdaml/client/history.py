"""What happened in a job, put together from its markers and its workers' traces."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

from lambdaml.formats import RECORD_FORMAT, decode_versioned
from lambdaml.jobs.documents import Marker
from lambdaml.jobs.record import Record
from lambdaml.jobs.trace import PHASES, TRACE, Trace

Row = dict[str, Any]


class History(NamedTuple):
    """Times are seconds into the job, without those for which it was stopped."""

    progress: list[Row]
    timeline: list[Row]
    restarts: list[Row]


def read_history(record: Record) -> History:
    markers = {m.generation: m for m in map(record.marker, range(1, record.latest().generation + 1)) if m}
    folder, history = f"{record.folder}generations/", History([], [], [])
    keys = [entry.key for entry in record.store.entries(folder) if entry.key.endswith(TRACE)]
    traces: dict[int, list[tuple[int, Trace]]] = defaultdict(list)
    for key, data in record.store.get_many(keys).items():
        number, _, name = key.removeprefix(folder).partition("/")
        trace = decode_versioned(data, Trace, RECORD_FORMAT, f"The record {record.store.url_of(key)}")
        traces[int(number)].append((int(name.partition(".")[0]), trace))
    for generation, marker in markers.items():
        own = sorted(traces[generation], key=lambda item: (item[0], [span.start for span in item[1].spans[:1]]))
        history.timeline.extend(_timeline(marker, own))
        history.progress.extend(_progress(marker, own))
        if generation > 1 and marker.state == "running":
            history.restarts.append({"seconds": round(marker.seconds, 4), "rank": None, "reason": marker.reason})
        for (before, _), (rank, trace) in pairwise(own):
            if rank == before and trace.spans:
                moment = _seconds(marker, trace.spans[0].start)
                history.restarts.append({"seconds": moment, "rank": rank, "reason": "A new worker took the rank."})
    return history


def _seconds(marker: Marker, moment: float) -> float:
    return round(marker.seconds + max(0.0, moment - marker.time), 4)


def _timeline(marker: Marker, traces: list[tuple[int, Trace]]) -> list[Row]:
    return [
        {
            "generation": marker.gangs,
            "rank": rank,
            "start": _seconds(marker, span.start),
            "end": _seconds(marker, span.end),
        }
        | {phase: round(seconds, 5) for phase, seconds in zip(PHASES, span.seconds, strict=False)}
        for rank, trace in traces
        for span in trace.spans
    ]


def _progress(marker: Marker, traces: list[tuple[int, Trace]]) -> list[Row]:
    """The lowest rank's points. Each epoch's first has the scores of all workers that scored it."""
    tallies: dict[int, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for point in (point for _, trace in traces for point in trace.points):
        for part, tally in point.tallies.items():
            tallies[point.epoch][part].append(tally)
    rows = []
    for point in (point for rank, trace in traces if rank == traces[0][0] for point in trace.points):
        row: Row = {"seconds": _seconds(marker, point.time), "generation": marker.gangs, "round": point.round}
        row |= {"epoch": point.epoch, "objective": point.objective}
        for part, found in tallies.pop(point.epoch, {}).items():
            count, known, loss, score = map(sum, zip(*found, strict=True))
            row |= {f"{part}_loss": loss / known} if known else {}
            if count and marker.options.labels == "classes":
                row[f"{part}_accuracy"] = score / count
            elif count and marker.options.labels == "numbers":
                row[f"{part}_rmse"] = math.sqrt(score / count)
        rows.append(row)
    return rows
