"""Listing, reading and removing jobs."""

from typing import Any

from lambdaml.errors import InputError
from lambdaml.jobs import output, verdict
from lambdaml.jobs.documents import Marker
from lambdaml.jobs.record import JOBS, SCRIPT_FILES, Record, is_in_a_run, is_model, spec_key, sweep_key
from lambdaml.jobs.result import Result, result_of
from lambdaml.jobs.sweeps import SweepRecord
from lambdaml.stores import DurableStore


def list_jobs(store: DurableStore) -> tuple[list[Result], list[str]]:
    """The jobs, oldest first, and what is wrong with the records that cannot be read."""
    found, problems = [], []
    for name in store.folders(f"{JOBS}/"):
        try:
            if record := Record.find(store, name):
                found.append((record.spec.created, result_of(record, record.latest())))
        except InputError as error:
            problems.append(str(error))
    return [result for _, result in sorted(found, key=lambda item: item[0])], problems


def read_logs(record: Record, rank: int | None) -> list[dict[str, Any]]:
    """Each worker's log and each generation's verdict, in order. A verdict has no rank."""
    folder = f"{record.folder}generations/"
    keys = [entry.key for entry in record.store.entries(folder) if entry.key.endswith((".log", output.ENDING))]
    logs: list[dict[str, Any]] = []
    for key, data in sorted(record.store.get_many(keys).items()):
        is_log = key.endswith(".log")
        text = data.decode(errors="replace") if is_log else "\n".join(line.text for line in output.decode(data))
        number, _, name = key.removeprefix(folder).partition("/")
        if rank in (None, writer := int(name.partition(".")[0])):
            logs.append({"generation": int(number), "rank": writer, "text": text})
    logs.sort(key=lambda log: log["rank"])
    for generation in range(1, record.latest().generation):
        if marker := record.marker(generation + 1):
            logs.append({"generation": generation, "rank": None, "text": marker.reason})
    return sorted(logs, key=lambda log: log["generation"])


def _history_once_ended(record: Record) -> list[Marker]:
    marker = record.latest()
    if marker.state == "running" and result_of(record, marker).state == "lost":
        marker = verdict.end(record, marker, "stopped", "It was lost, and then cleaned.")
    if marker.state == "running":
        raise InputError(f"Job {record.name!r} is running. Stop it first: lambdaml stop {record.name}")
    return list(filter(None, map(record.marker, range(1, marker.generation + 1))))


def _clean_sweep(sweep: SweepRecord, *, everything: bool) -> tuple[int, list[str]]:
    store, trials = sweep.store, list(filter(None, map(sweep.trial, range(len(sweep.spec.trials)))))
    for record in trials:
        _history_once_ended(record)  # before anything is removed
    cleaned = [clean(store, record.name, everything=everything) for record in trials]
    keys = [entry.key for entry in store.entries(sweep.folder)]
    store.delete([*keys, sweep_key(sweep.spec.name)])
    return len(keys) + 1 + sum(count for count, _ in cleaned), [model for _, kept in cleaned for model in kept]


def clean(store: DurableStore, name: str, *, everything: bool) -> tuple[int, list[str]]:
    """Remove a job, and free its name. Returns the number of files removed, and the models that were kept."""
    if sweep := SweepRecord.find(store, name):
        return _clean_sweep(sweep, everything=everything)
    record, latest_model = Record.find(store, name), None
    if record:
        markers = _history_once_ended(record)
        for channel in {record.channel(marker) for marker in markers}:
            verdict.remove_messages(record, channel, before=len(markers) + 1)
        # The last verdict names none if the job was resumed and then failed.
        latest_model = next((record.folder + m.report.model for m in reversed(markers) if m.report.model), None)
    keys = [entry.key for entry in store.entries(f"{JOBS}/{name}/") if is_in_a_run(entry.key)]
    if record is None and not keys:
        Record.open(store, name)
    # Models of earlier jobs of this name were kept on purpose.
    kept = {key for key in keys if key == latest_model or (is_model(key) and not (record and record.folder in key))}
    kept |= {key for key in keys if record and key.startswith(record.folder + SCRIPT_FILES)}
    doomed = [key for key in keys if everything or key not in kept]
    # Markers go last: a record without them would look like a job that has yet to run.
    store.delete([key for key in doomed if "/markers/" not in key])
    store.delete([spec_key(name)] if record else [])
    store.delete([key for key in doomed if "/markers/" in key])
    return len(doomed) + bool(record), [] if everything else [store.url_of(key) for key in sorted(kept)]
