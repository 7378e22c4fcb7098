"""What every handler and every local worker calls."""

import hashlib
from dataclasses import replace
from typing import Any

import msgspec

from lambdaml.data.files import Files
from lambdaml.errors import InputError
from lambdaml.jobs.launcher import REFERENCE_KEY
from lambdaml.jobs.record import Record
from lambdaml.jobs.result import result_of
from lambdaml.jobs.submit import Inputs, describe_inputs, submit
from lambdaml.stores import DurableStore, open_durable
from lambdaml.sync.meeting import join
from lambdaml.worker.events import Reference, Request, read_reference, read_request
from lambdaml.worker.invocation import Invocation
from lambdaml.worker.rank import Rank


def handle(event: object, context: Any, algorithm: str | None = None) -> dict[str, Any]:
    """Serve one rank of the job that the event describes or refers to, and return the job's result."""
    invocation = Invocation(context)
    if not isinstance(event, dict):
        raise InputError(f"An event must be a JSON object, not {type(event).__name__}.")
    if REFERENCE_KEY in event:
        return _serve_reference(read_reference(event), invocation)
    request = read_request(event, algorithm)
    invocation.password = request.password
    assert request.options.store is not None
    with open_durable(request.options.store, invocation.meter) as store:
        record = _submit(store, request, invocation)
        return result_of(record, Rank(record, record.latest(), request.rank, invocation).serve()).to_dict()


def _serve_reference(reference: Reference, invocation: Invocation) -> dict[str, Any]:
    job = reference.job_ref
    with open_durable(job.store, invocation.meter) as store:
        record = Record.open(store, job.name)
        if record.spec.run != job.run:
            raise InputError(f"This event belongs to an earlier job named {job.name!r}, which has been cleaned.")
        # A latecomer serves the newest generation, whichever one it was sent for.
        marker = Rank(record, record.latest(reference.generation), reference.rank, invocation).serve()
        return result_of(record, marker).to_dict()


def _submit(store: DurableStore, request: Request, invocation: Invocation) -> Record:
    options = request.options
    name = options.name or _meet(store, request, invocation)

    def prepare(_folder: str) -> Inputs:
        assert options.workers is not None
        with Files(invocation.meter) as files:
            return Inputs(*describe_inputs(files, options), options.workers)

    return submit(store, name, options, invocation.site, prepare)[0]


def _meet(store: DurableStore, request: Request, invocation: Invocation) -> str:
    """Ranks whose events name no job find each other by their shared options, and agree on a fresh name."""
    options = request.options
    assert options.workers is not None
    place = "event-" + hashlib.sha256(msgspec.json.encode(replace(options, name=None))).hexdigest()[:8]
    timeout = min(options.start_timeout, invocation.time_left() * 0.9)
    with open_durable(store.url, invocation.meter) as own:
        group, run = join(own, place, request.rank, options.workers, timeout, "auto")
        group.close()
    return f"{place}-{run[:8]}"
