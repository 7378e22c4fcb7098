"""Reading a handler's event."""

import os
from typing import Annotated, Any, NamedTuple

import msgspec

from lambdaml.algorithms import ASYNCHRONOUS
from lambdaml.errors import InputError
from lambdaml.jobs.checking import parse_options
from lambdaml.jobs.options import Options
from lambdaml.jobs.rules import WHOLE, convert
from lambdaml.worker import prototype

_COMMAND_ONLY = ("on", "stack", "out", "detach")


class _Job(msgspec.Struct):
    store: str
    name: str
    run: str


class Reference(msgspec.Struct):
    """What launchers send."""

    job_ref: _Job
    generation: Annotated[int, msgspec.Meta(ge=1)]
    rank: Annotated[int, msgspec.Meta(ge=0)]


class Request(NamedTuple):
    """What a user sends to one rank."""

    options: Options
    rank: int
    workers: int
    password: str | None
    shard: prototype.Shard | None


def check_object(event: object) -> dict[str, Any]:
    if not isinstance(event, dict):
        raise InputError(f"An event must be a JSON object, not {type(event).__name__}.")
    return event


def read_reference(event: dict[str, Any]) -> Reference:
    try:
        return msgspec.convert(event, Reference)
    except msgspec.ValidationError as error:
        raise InputError(f"The event's reference to a job is malformed: {error}.") from None


def read_options(event: dict[str, Any], algorithm: str | None) -> tuple[Options, str | None]:
    """``train``'s options from an event, with the function's defaults, and the channel's password."""
    for key in _COMMAND_ONLY:
        if key in event:
            raise InputError(f"The key {key!r} belongs to the command line, not to an event. Remove it.")
    asked = event.get("algorithm") or algorithm
    if algorithm and asked != algorithm and not {str(asked), algorithm} <= ASYNCHRONOUS:
        raise InputError(
            f"The key 'algorithm' is {event['algorithm']!r}, but this handler runs {algorithm}. "
            "Remove the key, or invoke handlers.worker."
        )
    defaults = {key: os.environ.get(f"LAMBDAML_{key.upper()}") or None for key in ("store", "channel")}
    given = {key: value for key, value in event.items() if value is not None}
    options, password = parse_options(defaults | {"algorithm": algorithm} | given)
    if not options.data:
        raise InputError("The event lacks the key 'data', the path or s3:// URL of the training data.")
    if not options.store:
        raise InputError("The event lacks the key 'store', and LAMBDAML_STORE is not set. Name a place for the model.")
    return options, password


def read_request(event: dict[str, Any], algorithm: str | None) -> Request:
    shard = None
    if prototype.is_prototype(event):
        event, shard = prototype.translate(event, algorithm)
    options, password = read_options({key: value for key, value in event.items() if key != "rank"}, algorithm)
    for key in ("rank", "workers"):
        if event.get(key) is None:
            raise InputError(f"The event lacks the key {key!r}. Invoke this handler once for each rank.")
    rank = convert("rank", event["rank"], WHOLE)
    if rank >= (options.workers or 0):
        raise InputError(f"The key 'rank' is {rank}, but {options.workers} workers have ranks from 0 to one less.")
    return Request(options, rank, options.workers or 0, password, shard)
