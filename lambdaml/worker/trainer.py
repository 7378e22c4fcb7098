"""One rank of a gang: setting up with the others, stepping, reviewing epochs and checkpointing."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import numpy as np
from msgspec.structs import replace

from lambdaml.algorithms.base import Synchronous
from lambdaml.algorithms.select import build, resolve
from lambdaml.data.files import Files
from lambdaml.data.shard import Shard, load_shard
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.record import Record
from lambdaml.models import family_of
from lambdaml.models.scaling import measure
from lambdaml.stores import Meter
from lambdaml.sync.group import Group
from lambdaml.worker.checkpoints import Checkpoints, Progress, Snapshot, restore
from lambdaml.worker.monitor import Monitor
from lambdaml.worker.shard_cache import ShardCache, size_of
from lambdaml.worker.workload import REACHED_TARGET, Workload, plateau


class Trainer:
    """Every method makes the same collective calls on every rank."""

    def __init__(self, record: Record, marker: Marker, group: Group, monitor: Monitor, meter: Meter) -> None:
        self._record, self._marker, self._group, self._monitor = record, marker, group, monitor
        options = self._options = marker.options
        self._cache = ShardCache(record, marker, group.rank)
        restored = restore(record, marker.generation, group, monitor.log) if marker.generation > 1 else None
        self._checkpoints = Checkpoints(record, marker, monitor.log, restored and restored.name)
        cached = self._load_cached() if restored or record.spec.shards else None
        shard = cached or self._parse(meter)
        self._is_cached = cached is not None
        self.unsaved_bytes = 0 if cached else size_of(shard)
        self.workload = Workload(record, marker, shard, measure(shard.parts["train"], group))
        if record.spec.shards:
            self.save_shard()  # the sweep's other trials wait for it
        objective = self.workload.objective
        if restored is None:
            notes = ["No checkpoint could be read, so training began again."] if marker.checkpoint else []
            self.progress = Progress(
                algorithm=resolve(options.algorithm, family_of(options.model), objective), notes=notes
            )
            self.algorithm = build(self.progress.algorithm, asdict(options))
            self.state, self.best_model = self.algorithm.init(objective.initial(group), 0, objective, group), None
        else:
            self.progress, self.state, self.best_model, own_state = restored.snapshot
            objective.rejoin(own_state, group, is_resized=restored.workers != group.workers)
            self.algorithm = build(self.progress.algorithm, asdict(options))
        self._saved_state = self.state if restored else None
        if restored and restored.workers != group.workers:
            self.progress.notes.append(
                f"It went from {restored.workers} to {group.workers} workers after {self.state.epoch} epochs, keeping "
                "the global model. Momentum, curvature history, duals and the place within the epoch were reset."
            )
            self.state = self.algorithm.init(self.state.model, self.state.epoch, objective, group)

    def step(self) -> None:
        assert isinstance(self.algorithm, Synchronous)
        self.state = self.algorithm.round(self.state, self.workload.objective, self._group)
        if self.state.loss is not None and not math.isfinite(self.state.loss):
            raise self.workload.diverged()

    @property
    def ending(self) -> str | None:
        """Why the last epoch ended training, if it did."""
        rule = self._options.target_loss, self._options.patience
        return self.progress.ending if self.progress.ending_rule == rule else None

    def review(self, new_epochs: int) -> None:
        self.progress.ending = self._find_ending(new_epochs)
        self.progress.ending_rule = self._options.target_loss, self._options.patience

    def note_progress(self, rounds: int) -> None:
        state, score = self.state, partial(self.workload.tally_sample, self.state.model)
        self._monitor.tracer.note(self.progress.rounds + rounds, state.epoch, state.loss, score)

    def save_shard(self) -> None:
        if not self._is_cached:
            self._cache.save(self.workload.shard)
            self._is_cached, self.unsaved_bytes = True, 0

    def checkpoint(self, rounds: int, *, with_shard: bool = True) -> None:
        if with_shard:
            self.save_shard()
        # The same state under a new name would pass for progress, and a job that always dies here would never fail.
        if self.state is self._saved_state:
            return
        self._saved_state = self.state
        objective, progress = self.workload.objective, replace(self.progress, rounds=self.progress.rounds + rounds + 1)
        snapshot = Snapshot(progress, self.state, self.best_model, objective.own_state())
        is_replicated = self.algorithm.replicated and not objective.has_own_state
        self._checkpoints.save(snapshot, self._group, replicated=is_replicated)

    def report(self, rounds: int) -> Report:
        return self.workload.report(self.progress, rounds, self.state.epoch, self.state.loss)

    def finish(self, count_rounds: Callable[[], int]) -> Report:
        """Save the model and score it. The scoring comes second, so no rank waits for the saving unwatched."""
        assert isinstance(self.algorithm, Synchronous)
        workload, group, x, distance = self.workload, self._group, self.best_model, None
        if x is None:
            if self.ending == REACHED_TARGET:
                x = self.state.model  # the one that did
            else:
                x, distance = self.algorithm.conclude(self.state, workload.objective, group)
            x = workload.objective.snapshot(x, group)
        if group.rank == 0:
            workload.save_model(x)
        totals = group.all_reduce(workload.tally(x, workload.parts))
        return workload.conclude(replace(self.report(count_rounds()), replica_distance=distance), x, totals)

    def _find_ending(self, new_epochs: int) -> str | None:
        options, progress, x = self._options, self.progress, self.state.model
        measure_train = options.target_loss is not None and not self.algorithm.exact_loss
        parts = ["train"] * measure_train + ["validation"] * bool(options.patience)
        x = self.workload.objective.snapshot(x, self._group) if parts else x
        losses = self.workload.losses(x, parts, self._group.all_reduce(self.workload.tally(x, parts))) if parts else {}
        objective = losses.get("train", self.state.loss)
        if options.target_loss is not None and objective is not None and objective <= options.target_loss:
            self.best_model = None
            return REACHED_TARGET
        if (loss := losses.get("validation")) is None or not options.patience:
            return None
        progress.stale_epochs += new_epochs
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss, progress.stale_epochs, self.best_model = loss, 0, x
        return plateau(options.patience) if progress.stale_epochs >= options.patience else None

    def _load_cached(self) -> Shard | None:
        shard = self._cache.load()
        if not self._group.all_reduce(np.array(shard is not None), "min"):
            return None
        self._monitor.log("Loaded the parsed shard.")
        return shard

    def _parse(self, meter: Meter) -> Shard:
        spec, options = self._record.spec, self._options
        with Files(meter, self._monitor.check) as files:
            assert spec.train is not None
            shard = load_shard(
                files, self._group, spec.train, spec.test, options.labels, options.validation, options.seed
            )
        self._monitor.log(f"Parsed {shard.parts['train'].rows:,} training rows.")
        return shard
