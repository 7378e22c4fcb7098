"""The options of ``train``: one table for the command line, Python and events."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from lambdaml.algorithms import ALGORITHMS, SCHEDULES, SGD_OPTIONS
from lambdaml.errors import InputError, suggest
from lambdaml.models import MODELS
from lambdaml.stores import Address, check_scheme
from lambdaml.sync.choice import PATTERNS
from lambdaml.sync.names import check_job_name

MAX_WORKERS = 10_000


class Rule(NamedTuple):
    type: Any
    phrase: str
    metavar: str


def _one_of(*choices: str) -> Rule:
    return Rule(Literal[choices], f"one of {', '.join(choices)}", "|".join(choices))


_Count = Annotated[int, Meta(ge=1, le=2**53)]
TEXT = Rule(Annotated[str, Meta(min_length=1)], "a text", "NAME")
_PLACE = TEXT._replace(phrase="a path or URL", metavar="PATH")
COUNT = Rule(_Count, "a whole number of 1 or more", "N")
WHOLE = Rule(Annotated[int, Meta(ge=0, le=2**53)], "a whole number of 0 or more", "N")
_POSITIVE = Rule(Annotated[float, Meta(gt=0, le=1e300)], "a number above 0", "X")
_WEIGHT = Rule(Annotated[float, Meta(ge=0, le=1e300)], "a number of 0 or more", "X")
_FRACTION = Rule(Annotated[float, Meta(ge=0, lt=1)], "a number from 0 to below 1", "FRACTION")
_SHARE = Rule(Annotated[float, Meta(gt=0, le=1)], "a number above 0 and up to 1", "X")
_SECONDS = Rule(Annotated[float, Meta(gt=0, le=1e8)], "a number of seconds above 0", "SECONDS")
_COLUMN = Rule(str, "a column's name or position", "COLUMN")
COLUMNS = Rule(tuple[str, ...], "a list of columns", "COLUMN")
SWITCH = Rule(bool, "true or false", "")


def _option(default: Any, rule: Rule, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Options:
    data: str = _option("", _PLACE, "a file, folder or glob, local or s3://; {rank} pins one file to each worker")
    model: str = _option("logistic", _one_of(*MODELS), "what to fit")
    algorithm: str = _option("auto", _one_of("auto", *ALGORITHMS), "how to fit it")
    workers: int | None = _option(
        None,
        Rule(Annotated[int, Meta(ge=1, le=MAX_WORKERS)], f"a whole number from 1 to {MAX_WORKERS:,}", "N"),
        "the number of workers (default: from the data's size, and locally the cores)",
    )
    on: str = _option("local", _one_of("local", "lambda"), "where the workers run")
    stack: str | None = _option(None, TEXT, "with --on lambda, the name given to deploy (default: lambdaml)")
    store: str | None = _option(
        None, _PLACE, "folder or s3:// URL for records and models (default: .lambdaml, or the stack's bucket)"
    )
    channel: str | None = _option(
        None,
        _PLACE,
        "where messages go: a folder, s3://, redis[s]://, memcached://, dynamodb:// or thrift:// (default: the store)",
    )
    name: str | None = _option(None, TEXT, "the job's id (default: generated)")
    out: str | None = _option(None, _PLACE, "also copy the model to this file")
    detach: bool = _option(False, SWITCH, "print the job's id and return")

    test: str | None = _option(None, _PLACE, "held-out data to score")
    validation: float = _option(0.0, _FRACTION, "the share of training rows to hold out")
    format: str | None = _option(None, _one_of("libsvm", "csv", "tsv", "npy"), "the data's format (default: detected)")
    label: str | None = _option(None, _COLUMN, "the label's column, by name or by position from 0 (default: detected)")
    label_file: str | None = _option(None, _PLACE, "the labels of .npy features")
    test_label_file: str | None = _option(None, _PLACE, "the labels of .npy test features")
    drop: tuple[str, ...] = _option((), COLUMNS, "a column to leave out; may be repeated")

    l2: float | None = _option(None, _WEIGHT, "the L2 penalty (default: 1/rows, or 0 with --l1)")
    l1: float = _option(0.0, _WEIGHT, "the L1 penalty")
    scale: str = _option("standard", _one_of("standard", "none"), "how algorithms see the features")
    seed: int = _option(0, WHOLE, "for batches and validation")
    epochs: int | None = _option(None, COUNT, "SGD: passes over the data (default: 10)")
    batch_size: int | Literal["full"] | None = _option(
        None,
        Rule(_Count | Literal["full"], f"{COUNT.phrase}, or full", "N|full"),
        "SGD: rows a worker (default: 256)",
    )
    lr: float | None = _option(None, _POSITIVE, "SGD: the learning rate (default: from the data's curvature)")
    momentum: float | None = _option(None, _FRACTION, "SGD: momentum (default: 0)")
    lr_schedule: str | None = _option(None, _one_of(*SCHEDULES), "SGD: how the rate falls (default: constant)")
    lr_decay: float | None = _option(
        None,
        _SHARE,
        "SGD: the schedule's factor (default: 0.9 an epoch; 0.1 for step)",
    )
    lr_step: int | None = _option(None, COUNT, "SGD: epochs between the step schedule's falls (default: 5)")
    local_steps: int | None = _option(
        None, COUNT, "model-avg, async: steps between exchanges (default: an epoch; async: 4)"
    )
    staleness: int | None = _option(None, COUNT, "async: the most updates by which a worker may lead (default: any)")
    alpha: float | None = _option(None, _SHARE, "async-easgd: how far the centre moves to a replica (default: 0.5)")
    rho: float | None = _option(None, _POSITIVE, "admm: the first rho (default: 0.1)")
    pattern: str = _option("auto", _one_of(*PATTERNS), "the all-reduce's pattern")

    tol: float | None = _option(None, _WEIGHT, "newton, lbfgs, admm: the relative tolerance for convergence")
    max_rounds: int | None = _option(None, COUNT, "end after this many of the algorithm's rounds")
    target_loss: float | None = _option(None, _WEIGHT, "end once the training objective is this low")
    patience: int | None = _option(None, COUNT, "end after this many epochs without a better validation loss")
    max_time: float = _option(6 * 3600.0, _SECONDS, "stop with a checkpoint after this long")
    lifetime: float | None = _option(None, _SECONDS, "a worker's life (default: the function's limit; locally 900)")
    checkpoint_every: float = _option(60.0, _SECONDS, "the time between checkpoints")
    worker_timeout: float = _option(30.0, _SECONDS, "the silence after which a worker counts as dead")
    start_timeout: float = _option(300.0, _SECONDS, "the time that all workers have to start")


RULES: dict[str, Rule] = {option.name: option.metadata["rule"] for option in fields(Options)}
_PER_ALGORITHM = sorted({name for entry in ALGORITHMS.values() for name in entry.options})
_PLACES = [name for name, rule in RULES.items() if rule is _PLACE]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, value: object, rule: Rule) -> Any:
    """The value as its option's type. Numbers may come as text, as they do from a command line."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()  # a NumPy scalar
    if rule is COLUMNS:
        value = [str(column) for column in (value if isinstance(value, list | tuple) else [value])]
    elif rule is _COLUMN and isinstance(value, int):
        value = str(value)
    elif isinstance(value, str) and rule.metavar in ("X", "FRACTION", "SECONDS", "N", "N|full"):
        value = _to_number(value)
    try:
        return msgspec.convert(value, rule.type, strict=False)
    except msgspec.ValidationError:
        given = "that" if "@" in str(value) else repr(value)  # a URL may hold a password
        raise InputError(f"{name} must be {rule.phrase}, not {given}.") from None


def _to_number(text: str) -> object:
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        return text


def parse_options(given: Mapping[str, object], base: Options | None = None) -> tuple[Options, str | None]:
    """Checked options with absolute paths, and the channel's password, which they no longer hold."""
    for name in sorted(given.keys() - RULES.keys()):
        raise InputError(f"Unknown option {name!r}.{suggest(name, RULES)} `lambdaml train --help` lists them.")
    values = {
        name: convert(f"{name} ({flag(name)})" if name != "data" else name, value, RULES[name])
        for name, value in given.items()
        if value is not None
    }
    addresses = {name: Address.parse(values[name]) for name in _PLACES if name in values}
    values |= {name: str(address) for name, address in addresses.items()}
    options = replace(base or Options(), **values)
    if options.name is not None:
        check_job_name(options.name)
    _check_algorithm(options)
    _check_together(options)
    if "channel" not in addresses:
        return options, None
    check_scheme(addresses["channel"])
    return options, addresses["channel"].password


def _check_algorithm(options: Options) -> None:
    # auto may be given SGD's options, so that one event suits every handler. ``unused`` warns of them.
    entry = ALGORITHMS.get(options.algorithm)
    for name in _PER_ALGORITHM:
        if getattr(options, name) is not None and name not in (entry.options if entry else (*SGD_OPTIONS, "tol")):
            users = " or ".join(other for other, entry in ALGORITHMS.items() if name in entry.options)
            raise InputError(
                f"{name} ({flag(name)}) does not apply to {options.algorithm}. "
                f"Leave it out, or use --algorithm {users}."
            )
    if options.l1 and entry and not entry.takes_l1:
        raise InputError(f"{options.algorithm} has no proximal step for l1 (--l1). Use --algorithm auto or admm.")


def _check_together(options: Options) -> None:
    if options.patience and not options.validation:
        raise InputError("--patience watches the validation loss. Add --validation 0.1, say.")
    if options.lr_decay and options.lr_schedule == "constant":
        raise InputError("--lr-decay does not apply to a constant schedule. Use --lr-schedule exponential or step.")
    if options.lr_step and options.lr_schedule != "step":
        raise InputError("--lr-step belongs to the step schedule. Add --lr-schedule step.")
    if options.test_label_file and not options.test:
        raise InputError("--test-label-file holds the labels of the test features. Name those with --test.")
    if options.stack and options.on != "lambda":
        raise InputError("--stack names a deployment on AWS. Add --on lambda.")
    if options.detach and options.out:
        raise InputError("--out needs this command to wait for the model. Leave out --detach, or --out.")


def unused(options: Options) -> list[str]:
    """Warnings about options that were accepted and will have no effect."""
    idle = [flag(name) for name in SGD_OPTIONS if getattr(options, name) is not None]
    if options.algorithm != "auto" or not idle:
        return []
    return [f"auto fits this model without SGD and ignores {', '.join(idle)}. For SGD, add --algorithm grad-avg."]
