"""One rank's data, objective and algorithm: setting them up, stepping, scoring and saving."""

import math
from dataclasses import asdict

import numpy as np
from msgspec.structs import replace

from lambdaml.algorithms.select import build, resolve
from lambdaml.data.files import Files
from lambdaml.data.shard import Shard, load_shard
from lambdaml.errors import JobError
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.record import Record
from lambdaml.models import MODELS
from lambdaml.models.linear import LinearObjective
from lambdaml.models.model import Model, penalty_of, to_bytes
from lambdaml.models.objective import Vector
from lambdaml.models.scoring import note_unknown, tally_all, to_metrics
from lambdaml.stores import Meter
from lambdaml.sync.group import Group
from lambdaml.worker.checkpoints import Checkpoints, Progress, Snapshot
from lambdaml.worker.monitor import Monitor
from lambdaml.worker.shard_cache import ShardCache, size_of


class Trainer:
    """Every method makes the same collective calls on every rank."""

    def __init__(self, record: Record, marker: Marker, group: Group, monitor: Monitor, meter: Meter) -> None:
        self._record, self._marker, self._group, self._monitor = record, marker, group, monitor
        options = self._options = marker.options
        self._cache = ShardCache(record, marker, group.rank)
        self._checkpoints = Checkpoints(record, marker.generation, group, monitor.log)
        restored = self._checkpoints.restore() if marker.generation > 1 else None
        cached = self._load_cached() if restored else None
        self._shard = cached or self._parse(meter)
        self.unsaved_bytes = 0 if cached else size_of(self._shard)
        self._is_cached = cached is not None
        self.objective = LinearObjective(
            options.model,
            self._shard.schema,
            self._shard.parts["train"],
            group,
            l2=options.l2,
            l1=options.l1,
            standardise=options.scale != "none",
        )
        name = restored[0].progress.algorithm if restored else resolve(options.algorithm, self.objective)
        self.algorithm = build(name, asdict(options))
        self.progress, self.state, self._best_model = self._begin(name, restored)
        self._saved_state = restored[0].state if restored else None

    def step(self) -> None:
        self.state = self.algorithm.round(self.state, self.objective, self._group)
        if self.state.loss is not None and not math.isfinite(self.state.loss):
            raise self._diverged()

    @property
    def ending(self) -> str | None:
        """Why the last epoch ended training, if it did."""
        rule = self._options.target_loss, self._options.patience
        return self.progress.ending if self.progress.ending_rule == rule else None

    def review_epoch(self) -> None:
        self.progress.ending = self._find_ending()
        self.progress.ending_rule = self._options.target_loss, self._options.patience

    def _find_ending(self) -> str | None:
        options, progress = self._options, self.progress
        measure_train = options.target_loss is not None and not self.algorithm.exact_loss
        parts = ["train"] * measure_train + ["validation"] * bool(options.patience)
        model = self.objective.to_model(self.state.model) if parts else None
        losses = (
            {part: to_metrics(model, t).get("loss") for part, t in self._tally(model, parts).items()} if model else {}
        )
        objective = (losses["train"] or 0.0) + penalty_of(model) if model and measure_train else self.state.loss
        if options.target_loss is not None and objective is not None and objective <= options.target_loss:
            self._best_model = None
            return "It reached --target-loss."
        if (loss := losses.get("validation")) is None or not options.patience:
            return None
        progress.stale_epochs += 1
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss, progress.stale_epochs, self._best_model = loss, 0, self.state.model
        if progress.stale_epochs >= options.patience:
            return f"The validation loss did not improve for {options.patience} epochs. The best model is kept."
        return None

    def checkpoint(self, rounds: int, *, with_shard: bool = True) -> None:
        if with_shard and not self._is_cached:
            self._cache.save(self._shard)
            self._is_cached, self.unsaved_bytes = True, 0
        # The same state under a new name would pass for progress, and a job that always dies here would never fail.
        if self.state is self._saved_state:
            return
        self._saved_state = self.state
        progress = replace(self.progress, rounds=self.progress.rounds + rounds + 1)
        self._checkpoints.save(Snapshot(progress, self.state, self._best_model), replicated=self.algorithm.replicated)

    def report(self, rounds: int) -> Report:
        schema = self._shard.schema
        return Report(
            algorithm=self.progress.algorithm,
            rows=self.objective.total_rows,
            features=schema.features,
            classes=schema.classes,
            rounds=self.progress.rounds + rounds,
            epochs=self.state.epoch,
            objective=self.state.loss,
            notes=[*self._shard.notes, *self.progress.notes],
        )

    def finish(self, rounds: int) -> Report:
        """Save the model and score it. The scoring comes second, so no rank waits for the saving unwatched."""
        x = self.state.model if self._best_model is None else self._best_model
        model, key = self.objective.to_model(x), f"model-{self._marker.generation}.safetensors"
        if self._group.rank == 0 and np.isfinite(x).all():
            self._record.store.put(self._record.folder + key, to_bytes(model))
        tallies = self._tally(model, list(self._shard.parts))
        metrics = {part: to_metrics(model, totals) for part, totals in tallies.items()}
        objective = metrics["train"]["loss"] + penalty_of(model)
        if not math.isfinite(objective):
            raise self._diverged()
        report, warnings = self.report(rounds + 1), []
        if "validation" in metrics and not metrics["validation"]["rows"]:
            warnings.append("No row was held out for validation. Raise --validation.")
        if objective > 1.001 * self.objective.first_loss() + 1e-12:
            warnings.append("The model is worse than the one it started from: training diverged. Lower --lr.")
        notes = report.notes + (note_unknown("the test data", tallies["test"]) if "test" in tallies else [])
        return replace(report, model=key, objective=objective, metrics=metrics, notes=notes, warnings=warnings)

    def _load_cached(self) -> Shard | None:
        shard = self._cache.load()
        if not self._group.all_reduce(np.array(shard is not None), "min"):
            return None
        self._monitor.log("Loaded the parsed shard.")
        return shard

    def _parse(self, meter: Meter) -> Shard:
        spec, options = self._record.spec, self._options
        with Files(meter, self._monitor.check) as files:
            labels = MODELS[options.model]
            shard = load_shard(files, self._group, spec.train, spec.test, labels, options.validation, options.seed)
        self._monitor.log(f"Parsed {shard.parts['train'].rows:,} training rows.")
        return shard

    def _begin(self, name: str, restored: tuple[Snapshot, int] | None) -> Snapshot:
        if restored is None:
            state = self.algorithm.init(self.objective.initial(), 0, self.objective, self._group)
            notes = ["No checkpoint could be read, so training began again."] if self._marker.checkpoint else []
            return Snapshot(Progress(algorithm=name, notes=notes), state, None)
        (progress, state, best_model), workers = restored
        if workers != self._group.workers:
            progress.notes.append(
                f"It went from {workers} to {self._group.workers} workers after {state.epoch} epochs, keeping "
                "the global model. Momentum, curvature history, duals and the place within the epoch were reset."
            )
            state = self.algorithm.init(state.model, state.epoch, self.objective, self._group)
        return Snapshot(progress, state, best_model)

    def _tally(self, model: Model, parts: list[str]) -> dict[str, Vector]:
        totals = self._group.all_reduce(np.stack([tally_all(model, self._shard.parts[part]) for part in parts]))
        if not np.isfinite(totals).all():
            raise self._diverged()
        return dict(zip(parts, totals, strict=True))

    def _diverged(self) -> JobError:
        remedy = "Lower --lr" if hasattr(self.algorithm, "lr") else "Check the data for huge values"
        scaled = ", or leave out --scale none" if self._options.scale == "none" else ""
        return JobError(f"The loss became NaN or infinite at step {self.state.step}. {remedy}{scaled}.")
