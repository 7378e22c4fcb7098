"""One rank's data and objective: scoring a model on them, and saving it."""

import math

import numpy as np
from msgspec.structs import replace

from lambdaml.algorithms import ALGORITHMS
from lambdaml.data.shard import Shard
from lambdaml.errors import JobError
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.record import Record
from lambdaml.models.linear import LinearObjective
from lambdaml.models.model import penalty_of, to_bytes
from lambdaml.models.objective import Vector
from lambdaml.models.scaling import Moments
from lambdaml.models.scoring import note_unknown, tally_all, to_metrics
from lambdaml.worker.checkpoints import Progress

REACHED_TARGET = "It reached --target-loss."


def plateau(patience: int) -> str:
    return f"The validation loss did not improve for {patience} epochs. The best model is kept."


class Workload:
    def __init__(self, record: Record, marker: Marker, shard: Shard, moments: Moments) -> None:
        self._record, self._options = record, marker.options
        self._model_key = f"model-{marker.generation}.safetensors"
        self.shard, self.moments = shard, moments
        self.parts = list(shard.parts)
        options = marker.options
        self.objective = LinearObjective(
            options.model,
            shard.schema,
            shard.parts["train"],
            moments,
            l2=options.l2,
            l1=options.l1,
            standardise=options.scale != "none",
        )

    def tally(self, x: Vector, parts: list[str]) -> Vector:
        """This shard's tallies, a row a part. The other methods take their sum over all ranks."""
        model = self.objective.to_model(x)
        return np.stack([tally_all(model, self.shard.parts[part]) for part in parts])

    def losses(self, x: Vector, parts: list[str], totals: Vector) -> dict[str, float]:
        """The mean loss of each part that has one. That of ``train`` includes the penalty."""
        model = self.objective.to_model(x)
        metrics = {part: to_metrics(model, row) for part, row in zip(parts, totals, strict=True)}
        losses = {part: m["loss"] + penalty_of(model) * (part == "train") for part, m in metrics.items() if "loss" in m}
        if not all(map(math.isfinite, losses.values())):
            raise self.diverged()
        return losses

    def save_model(self, x: Vector) -> None:
        if np.isfinite(x).all():
            self._record.store.put(self._record.folder + self._model_key, to_bytes(self.objective.to_model(x)))

    def report(self, progress: Progress, rounds: int, epochs: int, objective: float | None) -> Report:
        return Report(
            algorithm=progress.algorithm,
            rows=self.objective.total_rows,
            features=self.shard.schema.features,
            classes=self.shard.schema.classes,
            rounds=progress.rounds + rounds,
            epochs=epochs,
            objective=objective,
            notes=[*self.shard.notes, *progress.notes],
        )

    def conclude(self, report: Report, x: Vector, totals: Vector) -> Report:
        """The report with the saved model and its scores on all parts."""
        objective, model = self.losses(x, self.parts, totals)["train"], self.objective.to_model(x)
        tallies = dict(zip(self.parts, totals, strict=True))
        metrics, warnings = {part: to_metrics(model, row) for part, row in tallies.items()}, []
        if "validation" in metrics and not metrics["validation"]["rows"]:
            warnings.append("No row was held out for validation. Raise --validation.")
        if objective > 1.001 * self.objective.first_loss() + 1e-12:
            warnings.append("The model is worse than the one it started from: training diverged. Lower --lr.")
        notes = report.notes + (note_unknown("the test data", tallies["test"]) if "test" in tallies else [])
        return replace(
            report, model=self._model_key, objective=objective, metrics=metrics, notes=notes, warnings=warnings
        )

    def diverged(self) -> JobError:
        entry = ALGORITHMS.get(self._options.algorithm)
        remedy = "Lower --lr" if entry and "lr" in entry.options else "Check the data for huge values"
        scaled = ", or leave out --scale none" if self._options.scale == "none" else ""
        return JobError(f"The loss became NaN or infinite during training. {remedy}{scaled}.")
