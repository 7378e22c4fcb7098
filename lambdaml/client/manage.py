"""Listing, reading and removing jobs."""

from typing import Any

from lambdaml.errors import InputError
from lambdaml.jobs import verdict
from lambdaml.jobs.record import JOBS, Record, is_in_a_run, spec_key
from lambdaml.jobs.result import Result, result_of
from lambdaml.stores import DurableStore
from lambdaml.sync.names import check_job_name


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
    texts = record.store.get_many([entry.key for entry in record.store.entries(folder) if entry.key.endswith(".log")])
    logs: list[dict[str, Any]] = []
    for key, text in texts.items():
        number, _, name = key.removeprefix(folder).partition("/")
        if rank in (None, writer := int(name.partition(".")[0])):
            logs.append({"generation": int(number), "rank": writer, "text": text.decode(errors="replace")})
    logs.sort(key=lambda log: log["rank"])
    for generation in range(1, record.latest().generation):
        if marker := record.marker(generation + 1):
            logs.append({"generation": generation, "rank": None, "text": marker.reason})
    return sorted(logs, key=lambda log: log["generation"])


def clean(store: DurableStore, name: str, *, everything: bool) -> tuple[int, list[str]]:
    """Remove a job, and free its name. Returns the number of files removed, and the models that were kept."""
    check_job_name(name)
    record = Record.find(store, name)
    keys = [entry.key for entry in store.entries(f"{JOBS}/{name}/") if is_in_a_run(entry.key)]
    if record is None and not keys:
        Record.open(store, name)
    # Models of earlier jobs of this name were kept on purpose.
    kept = {key for key in keys if key.split("/")[3].startswith("model-") and not (record and record.folder in key)}
    if record:
        marker = record.latest()
        if marker.state == "running":
            if result_of(record, marker).state != "lost":
                raise InputError(f"Job {name!r} is running. Stop it first: lambdaml stop {name}")
            marker = verdict.end(record, marker, "stopped", "It was lost, and then cleaned.")
        earlier = filter(None, map(record.marker, range(1, marker.generation + 1)))
        for channel in {record.channel(each) for each in earlier}:
            verdict.remove_messages(record, channel, before=marker.generation + 1)
        kept |= {f"{record.folder}{marker.report.model}"} & set(keys)
    doomed = [key for key in keys if everything or key not in kept]
    # Markers go last: a record without them would look like a job that has yet to run.
    store.delete([key for key in doomed if "/markers/" not in key])
    store.delete([spec_key(name)] if record else [])
    store.delete([key for key in doomed if "/markers/" in key])
    return len(doomed) + bool(record), [] if everything else [store.url_of(key) for key in sorted(kept)]
