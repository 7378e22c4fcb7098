"""Going on with a job that has ended or is lost."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lambdaml.client.target import Target
from lambdaml.client.train import Ending, attend, check_before_start
from lambdaml.client.watch import Observer
from lambdaml.data.files import Files
from lambdaml.errors import InputError
from lambdaml.jobs import verdict
from lambdaml.jobs.checking import parse_options
from lambdaml.jobs.record import Record
from lambdaml.jobs.result import result_of
from lambdaml.jobs.submit import check_unchanged

# What may change: none of these alters the objective or the meaning of a checkpoint.
RESUME_OPTIONS = (
    *("workers", "channel", "pattern", "out", "detach", "epochs", "tol", "max_rounds", "target_loss", "patience"),
    *("local_steps", "topology"),  # only beside workers, since they may have an entry for each
    *("max_time", "max_cost", "lifetime", "checkpoint_every", "worker_timeout", "start_timeout"),
)


def resume(record: Record, changes: Mapping[str, Any], observer: Observer, password: str | None = None) -> Ending:
    marker, spec = record.latest(), record.spec
    options, given_password = parse_options(changes, marker.options)
    password = given_password or password
    if options.workers == marker.workers and {"local_steps", "topology"} & changes.keys():
        raise InputError("--local-steps and --topology can change only with --workers. Train a new job instead.")
    lasting = replace(options, out=None, detach=False)
    if marker.state == "running" and result_of(record, marker).state != "lost":
        if lasting != marker.options:
            raise InputError(f"Job {record.name!r} is running. To change it, first run `lambdaml stop {record.name}`.")
        observer.say(f"Job {record.name} is running already.")
        return attend(record, marker, options, password, observer, launch=False)
    check_unchanged(record)
    if marker.state == "succeeded" and lasting == marker.options:
        observer.say(f"Job {record.name} has succeeded. To train it further, give --epochs or --max-rounds.")
        return attend(record, marker, options, password, observer, launch=False)
    done = marker.report.epochs
    if marker.state == "succeeded" and options.epochs != marker.options.epochs and (options.epochs or 0) <= done:
        raise InputError(f"Job {record.name!r} has run {done} epochs, and --epochs counts them too. Give more.")
    sources = spec.sources
    if options.workers != marker.workers:
        if any(source.pinned for source in sources):
            raise InputError(f"Job {record.name!r} has one file for each worker, so --workers cannot change.")
        if not spec.script:
            observer.say("With another number of workers, it goes on from the global model alone.")
    target = Target()
    if marker.site.function:
        from lambdaml.client.lambda_target import LambdaTarget

        target = LambdaTarget(marker.site.function)
    check_before_start(target, options, password, observer)
    with Files() as files:
        target.count_workers(options, files, sources)
    if marker.state == "running":
        marker = verdict.end(record, marker, "stopped", "All its workers had died.")
    proposed = verdict.reopen(record, marker, lasting) if marker.state != "running" else None
    if proposed is None:
        raise InputError(f"Job {record.name!r} was taken up by someone else just now. See `lambdaml status`.")
    return attend(record, proposed, options, password, observer, launch=True)
