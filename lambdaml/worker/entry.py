"""What every handler and every local worker calls."""

import os
from typing import Any

from lambdaml.errors import InputError
from lambdaml.jobs.launcher import REFERENCE_KEY
from lambdaml.jobs.record import Record
from lambdaml.jobs.result import result_of
from lambdaml.stores import open_durable
from lambdaml.stores.passwords import NOT_IN_EVENTS, SECRET_VARIABLE
from lambdaml.worker.events import Reference, check_object, read_reference, read_request
from lambdaml.worker.gathering import find_job
from lambdaml.worker.invocation import Invocation
from lambdaml.worker.prototype import OwnWrite
from lambdaml.worker.rank import Rank


def handle(event: object, context: Any, algorithm: str | None = None) -> dict[str, Any]:
    """Serve one rank of the job that the event describes or refers to, and return the job's result."""
    invocation, keys = Invocation(context), check_object(event)
    if REFERENCE_KEY in keys:
        return _serve_reference(read_reference(keys), invocation)
    try:
        request = read_request(keys, algorithm)
    except OwnWrite as reason:
        return {"state": "ignored", "reason": str(reason)}
    if request.password and invocation.on_lambda and not os.environ.get(SECRET_VARIABLE):
        raise InputError(NOT_IN_EVENTS)  # the next generation would not have it
    invocation.password = request.password
    assert request.options.store is not None
    with open_durable(request.options.store, invocation.meter) as store:
        record = find_job(store, request, invocation)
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
