"""Submitting a job of any kind, or resuming it, and waiting for its end."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from lambdaml.client import watch
from lambdaml.client.target import Options, Target, find_target, target_at
from lambdaml.client.watch import Observer
from lambdaml.data.files import Files
from lambdaml.errors import InputError, JobError, StoreError, counted
from lambdaml.models import user_code
from lambdaml.options import flag
from lambdaml.runtime.documents import Generation, StopReason
from lambdaml.runtime.generations import end_job, reopen
from lambdaml.runtime.launchers import Launcher, Starter, launcher_for
from lambdaml.runtime.options import JobOptions
from lambdaml.runtime.prices import load_overrides
from lambdaml.runtime.record import Code, Record
from lambdaml.runtime.task import Task
from lambdaml.stores import Address, DurableStore, holds_files, is_local, open_durable, service_of, split_file
from lambdaml.tasks import name_of
from lambdaml.tasks.result import Result, result_of
from lambdaml.tasks.script.task import ScriptOptions, ScriptTask
from lambdaml.tasks.submit import differences, generate_name, submit
from lambdaml.tasks.train.task import TrainTask

_FINAL_FIELDS = ("model", "out", "converged", "metrics", "diagnostics", "warnings")  # of a report. Resuming clears them


class Finished(NamedTuple):
    """A job's result, with what decides the exit status or the exception."""

    result: Result
    bad_input: bool
    interrupted: bool


def result_or_raise(finished: Finished) -> Result:
    """The result, for Python's callers."""
    if finished.interrupted:
        raise KeyboardInterrupt
    if finished.result.state == "failed":
        raise (InputError if finished.bad_input else JobError)(finished.result.reason)
    return finished.result


def run_job(
    target: Target,
    options: Options,
    password: str | None,
    observer: Observer,
    prepare: Callable[[Options, DurableStore, str], tuple[Task, int]],
    code: Code | None = None,
    check_same: Callable[[Record], None] = lambda record: None,
) -> Finished:
    """``prepare`` gives a new job's task and workers, from its folder. ``check_same`` may refuse an existing job."""
    options = target.with_defaults(options)
    check_before_start(target, options, password, observer)
    assert options.store is not None
    name = options.name or generate_name()
    with open_durable(options.store) as store, watch.stop_on_interrupt(store, name):
        record, is_new = submit(store, name, options, target.site, partial(prepare, options, store), code)
        if not is_new:
            check_same(record)
            record.task.check_inputs(name)
            observer.say(f"Job {name} exists with these options.")
            if changed := differences(options, record.latest().all_options):
                observer.say(f"It has since been resumed with other {', '.join(changed)}, and the result is of those.")
        return launch_and_wait(record, record.latest(), options, password, observer, launch=is_new)


def run_task(kind: type[Task], given: Mapping[str, Any], observer: Observer) -> Finished:
    """For a task that needs nothing but its options."""
    options, password = kind.options_class.parse(given)
    target, workers = find_target(options.on, options.stack), options.workers or 1
    target.check_concurrency(workers)
    return run_job(target, options, password, observer, lambda *_: (kind(), workers))


def run_script(
    path: str, arguments: Sequence[str], include: Sequence[str], given: Mapping[str, Any], observer: Observer
) -> Finished:
    options, password = ScriptOptions.parse(given)
    if (workers := options.workers) is None:
        raise InputError("run needs the number of ranks. Give --workers.")
    if not is_local(path):
        raise InputError(f"The script must be a local file, which {Address.parse(path)} is not. Download it first.")
    task = ScriptTask(path=str(Address.parse(path)), arguments=list(arguments), folder=os.getcwd())
    shipped, target = user_code.gather(task.path, include), find_target(options.on, options.stack).for_scripts()
    if user_code.needs(shipped, "torch"):
        target.check_torch(path)
    target.check_concurrency(workers)

    def check_same(record: Record) -> None:
        if record.task != task:
            raise InputError(
                f"Job {record.name!r} exists with another script or other arguments. Choose another name, "
                f"or free this one with `lambdaml clean {record.name}`."
            )

    code = {user_code.split(task.path)[0]: shipped}
    return run_job(target, options, password, observer, lambda *_: (task, workers), code, check_same)


def resume(record: Record, changes: Mapping[str, Any], observer: Observer, password: str | None = None) -> Finished:
    generation, task = record.latest(), record.task
    before = task.options_class.from_dict(generation.all_options)
    for name in changes:
        if not any(name in declared for _, declared in task.options_class.declarations()):
            raise InputError(f"{flag(name)} does not apply to a {name_of(task)} job. Leave it out.")
    options, given_password = task.options_class.parse(changes, before)
    password, is_changed = given_password or password, options.for_record() != before
    remarks = task.check_resume(record.name, generation, options, changes.keys())
    if generation.state == "running" and result_of(record, generation).state != "lost":
        if is_changed:
            raise InputError(f"Job {record.name!r} is running. To change it, first run `lambdaml stop {record.name}`.")
        observer.say(f"Job {record.name} is running already.")
        return launch_and_wait(record, generation, options, password, observer, launch=False)
    task.check_inputs(record.name)
    if generation.state == "succeeded" and not is_changed:
        observer.say(f"Job {record.name} has succeeded. {options.advice_to_continue()}".rstrip())
        return launch_and_wait(record, generation, options, password, observer, launch=False)
    for remark in remarks:
        observer.say(remark)
    target = target_at(generation.site)
    if task.runs_user_programs:
        target = target.for_scripts()  # it may have begun on the worker function, when the stack had one zip
    check_before_start(target, options, password, observer)
    target.check_concurrency(options.workers or generation.workers)
    if isinstance(task, TrainTask):
        target.count_workers(options, task.sources)  # type: ignore[arg-type]  # for its check of the memory
    if generation.state == "running":
        generation = end_job(record, generation, StopReason("lost", "stopped", "All its workers had died."))
    report = {name: value for name, value in generation.report.items() if name not in _FINAL_FIELDS}
    generation = replace(generation, site=target.site)
    proposed = reopen(record, generation, options.for_record(), report) if generation.state != "running" else None
    if proposed is None:
        raise InputError(f"Job {record.name!r} has just been resumed by another command. See `lambdaml status`.")
    return launch_and_wait(record, proposed, options, password, observer, launch=True)


def check_before_start(target: Target, options: JobOptions, password: str | None, observer: Observer) -> None:
    """Find now what would otherwise fail after the workers have been paid for."""
    load_overrides()
    target.check(options, password, observer)
    if subject := options.what_needs_torch():
        target.check_torch(subject)
    if options.needs_lightgbm():
        target.check_lightgbm()
    if options.model_out:
        _check_out(options.model_out)
    # A cache in the functions' VPC cannot be reached from here.
    if options.channel and (target.site.function is None or service_of(options.channel).is_billed):
        target.check_channel(options.channel, password)


def _check_out(location: str) -> None:
    out = Address.parse(location)
    folder = os.path.dirname(out.path)
    # The model is renamed into place, which would replace a device such as /dev/null.
    is_no_file = os.path.exists(location) and not os.path.isfile(location)
    if not holds_files(location) or not out.path or out.path.endswith("/") or is_no_file:
        raise InputError(f"--out must name a local or s3:// file, which {out} is not.")
    if is_local(location) and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"--out: {folder} is not a folder that can be written to. Create it, or name another.")
    with Files() as files, suppress(StoreError):  # the user may be allowed to write there, and not to read
        # In safetensors, a JSON header follows its length.
        if (old := files.stat(location)) and old.size and files.read(old, 0, 10)[8:] != b'{"':
            raise InputError(f"--out would overwrite {location}, which is no model file. Name another, or delete it.")


def launch_and_wait(
    record: Record,
    generation: Generation,
    options: JobOptions,
    password: str | None,
    observer: Observer,
    *,
    launch: bool,
) -> Finished:
    """Launch the generation if asked to, and wait until the job ends unless --detach is given."""
    launcher, interrupted = launcher_for(generation.site, password), False
    with watch.reporting_lost_contact(record, generation):
        try:
            if launch:
                observer.say(f"Job {record.name}: {counted(generation.workers, 'workers')} {generation.site.where}.")
                watch.start(record, generation, launcher)
            if options.detach:
                generation = _detach(record, generation, launcher, has_launched=launch)
            else:
                generation = watch.follow(record, generation, launcher, observer)
        except KeyboardInterrupt:
            generation, interrupted = watch.stop(record, launcher, observer.say), True
        result = result_of(record, generation)
    if options.model_out and generation.state != "failed" and result.model:
        copy_model(record, generation, options.model_out)
    return Finished(result, bad_input=generation.bad_input, interrupted=interrupted)


def _detach(record: Record, generation: Generation, launcher: Launcher, *, has_launched: bool) -> Generation:
    if has_launched and generation.site.function is None:
        # Nothing like Lambda's retries would restart a process that died before its claim.
        Starter(record, generation, launcher, delay=1).wait_until_started(generation.options.start_timeout)
    elif not has_launched and generation.state == "running":
        # Whoever submitted it may have died before launching.
        Starter(record, generation, launcher, delay=0).poll()
    return record.newest_from(generation)


def copy_model(record: Record, generation: Generation, out: str) -> None:
    key = f"{record.folder}{generation.report['model']}"
    if (data := record.store.get(key)) is None:
        raise JobError(f"The model {record.store.url_of(key)} has been removed. Train it again under another name.")
    folder, name = split_file(out)
    try:
        with open_durable(folder) as destination:
            destination.put(name, data)
    except StoreError as error:
        raise StoreError(f"{error} The model is kept at {record.store.url_of(key)}.") from None
