"""Running a sweep's trials side by side."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from lambdaml.client import watch
from lambdaml.client.leaderboard import is_unfinished
from lambdaml.client.resume import resume
from lambdaml.client.target import Target
from lambdaml.client.train import attend, check_before_start, prepare_inputs
from lambdaml.client.watch import Observer
from lambdaml.data.files import Files
from lambdaml.errors import InputError, LambdaMLError
from lambdaml.jobs.checking import parse_options, unused
from lambdaml.jobs.options import Options
from lambdaml.jobs.record import Record, new_token, shard_folder
from lambdaml.jobs.result import result_of
from lambdaml.jobs.sites import launcher_for
from lambdaml.jobs.submit import Inputs, check_unchanged, reading_of, submit
from lambdaml.jobs.sweeps import SweepRecord

if TYPE_CHECKING:
    from lambdaml.client.arrays import Arrays

_LAUNCHERS = 2  # on Lambda, a gang needs that much more concurrency


def options_of(sweep: SweepRecord, number: int) -> Options:
    return parse_options(sweep.spec.trials[number] | {"name": sweep.trial_name(number)}, sweep.spec.options)[0]


def _data_key(options: Options) -> str:
    return repr((asdict(reading_of(options)), options.test, options.test_label_file))


class Trials:
    """They start in order. One that needs shards which another is parsing waits for those."""

    def __init__(
        self,
        sweep: SweepRecord,
        target: Target,
        password: str | None,
        arrays: "Mapping[str, Arrays]",
        concurrency: int | None,
        observer: Observer,
    ) -> None:
        self.sweep, self._target, self._password, self._arrays, self._observer = (
            sweep,
            target,
            password,
            arrays,
            observer,
        )
        self._concurrency = concurrency or target.concurrency()
        self._inputs: dict[str, Inputs] = {}
        self._running: dict[threading.Thread, Record] = {}
        self._parsers: dict[str, threading.Thread] = {}  # by the folder of shards
        self._parsed: set[str] = set()
        self._said: set[str] = set()

    def run(self) -> bool:
        """Returns whether it was interrupted."""
        count = len(self.sweep.spec.trials)
        self._observer.say(f"Sweep {self.sweep.spec.name}: {count} trials, up to {self._concurrency} workers at once.")
        begun = [self.sweep.trial(number) for number in range(count)]
        for record in filter(None, begun):
            if _data_key(record.spec.options) not in self._inputs:
                check_unchanged(record)
                self._inputs[_data_key(record.spec.options)] = Inputs(record.spec.train, record.spec.test, 0)
        try:
            for number, found in enumerate(begun):
                if found is None:
                    self._begin(number)
                elif is_unfinished(result_of(found, found.latest())):
                    self._wait_for_room(found.latest().workers)
                    self._start(found, is_new=False)
            self._wait_for_room(self._concurrency + 1)
        except KeyboardInterrupt:
            self._stop_all()
            return True
        return False

    def _begin(self, number: int) -> None:
        sweep = self.sweep
        try:
            options = options_of(sweep, number)
            check_before_start(self._target, options, self._password, Observer())
            inputs = self._prepare(options)
            self._wait_for_room(inputs.workers)
            self._wait_for_shards(options, inputs)
            # Only now: a job's clocks run from when it is submitted.
            record, is_new = submit(sweep.store, sweep.trial_name(number), options, self._target.site, lambda _: inputs)
            if record.spec.shards != sweep.shards:
                raise InputError(
                    f"Another job is named {record.name!r}. Clean it, or choose another name for the sweep."
                )
        except LambdaMLError as error:
            sweep.store.put(sweep.refusal_key(number), str(error).encode())
            self._observer.say(f"{sweep.trial_name(number)}: failed. {error}")
            return
        for warning in set(unused(options)) - self._said:
            self._said.add(warning)
            self._observer.say(f"warning: {warning}")
        self._start(record, is_new=is_new)

    def _prepare(self, options: Options) -> Inputs:
        """The data is described, unpacked and uploaded once for each way of reading it."""
        sweep, target = self.sweep, self._target
        if (key := _data_key(options)) not in self._inputs:
            folder = f"{sweep.folder}{new_token()}/"
            self._inputs[key] = prepare_inputs(target, options, sweep.store, self._arrays, self._observer, folder)
        train, test = self._inputs[key][:2]
        with Files() as files:
            workers = target.count_workers(options, files, list(filter(None, (train, test))))
        if not options.workers:
            workers = min(workers, max(1, self._concurrency - self._room_for(0)))
        return Inputs(train, test, workers, shards=sweep.shards)

    def _room_for(self, workers: int) -> int:
        return workers + _LAUNCHERS * bool(self._target.site.function)

    def _wait_for_room(self, workers: int) -> None:
        """A trial that is larger than the limit runs alone."""
        while self._running:
            self._running = {thread: record for thread, record in self._running.items() if thread.is_alive()}
            taken = sum(self._room_for(record.spec.options.workers or 0) for record in self._running.values())
            if taken + self._room_for(workers) <= self._concurrency:
                return
            time.sleep(0.02)

    def _wait_for_shards(self, options: Options, inputs: Inputs) -> None:
        folder = shard_folder(self.sweep.shards, inputs.train, inputs.test, options, inputs.workers)
        keys, waited = [f"{folder}{rank}/index" for rank in range(inputs.workers)], 0.0
        while keys and (parser := self._parsers.get(folder)) and parser.is_alive():
            found, waited = self.sweep.store.wait(keys, 0.5, waited), waited + 0.5
            keys = [key for key in keys if key not in found]
        if not keys:
            self._parsers.pop(folder, None)
            self._parsed.add(folder)

    def _start(self, record: Record, *, is_new: bool) -> None:
        thread = threading.Thread(target=self._attend, args=(record, is_new), daemon=True)
        self._running[thread] = record
        if (folder := record.shard_folder(record.latest())) not in self._parsed:
            self._parsers[folder] = thread
        thread.start()

    def _attend(self, record: Record, is_new: bool) -> None:
        marker, quiet = record.latest(), Observer()
        try:
            if is_new:
                result = attend(record, marker, marker.options, self._password, quiet, launch=True).result
            else:
                result = resume(record, {}, quiet, self._password).result
        except LambdaMLError as error:
            self._observer.say(f"{record.name}: {error}")
            return
        loss = result.metrics.get("validation", {}).get("loss")
        said = result.reason.splitlines()[-1] if loss is None else f"Validation loss {loss:.6g}."
        self._observer.say(f"{record.name}: {result.state}. {said}")

    def _stop_all(self) -> None:
        self._observer.say("Stopping the trials after a checkpoint.")
        for record in self._running.values():
            record.request_stop(record.latest())
        for thread, record in self._running.items():
            watch.stop(record, launcher_for(record.spec.site))
            with suppress(KeyboardInterrupt):
                thread.join(30)
