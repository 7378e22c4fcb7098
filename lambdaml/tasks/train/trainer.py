"""The training loop of every synchronous algorithm."""

import dataclasses
import time
from functools import partial

import numpy as np
from msgspec.structs import replace

from lambdaml.algorithms import algorithm_class
from lambdaml.algorithms.base import State, Synchronous
from lambdaml.algorithms.objective import Vector
from lambdaml.errors import counted
from lambdaml.features.encoding import fill_gaps
from lambdaml.models.moments import measure_for
from lambdaml.options import load_class
from lambdaml.runtime.checkpoints import Restored
from lambdaml.runtime.context import Context
from lambdaml.runtime.documents import StopReason
from lambdaml.runtime.task import Outcome
from lambdaml.tasks.result import Report
from lambdaml.tasks.train.evaluator import Evaluator, lacks_means
from lambdaml.tasks.train.folds import Folds
from lambdaml.tasks.train.merging import MergeTree
from lambdaml.tasks.train.options import TrainOptions
from lambdaml.tasks.train.progress import (
    CONVERGED,
    LATE_SHARE,
    MAX_ROUNDS,
    TARGET_LOSS,
    UNPROVED,
    TrainCheckpoint,
    parts_to_review,
    ran_all_epochs,
    warn_of_ending,
)
from lambdaml.tasks.train.shards import ShardCache
from lambdaml.tasks.train.task import TrainTask

_FITS_OF_A_PATH = 10  # by which --l2 auto multiplies the default of --max-rounds


class Trainer:
    """Creating one loads the shard and the last checkpoint. Every method makes the same collectives on every rank."""

    def __init__(self, task: TrainTask, context: Context) -> None:
        self._context, self._group = context, context.group
        self._options: TrainOptions = context.options
        restored = context.restore()
        saved = TrainCheckpoint.decode(restored.checkpoint) if restored else None
        self._cache = ShardCache(task, context)
        shard = self._cache.load_or_parse(may_exist=bool(restored or task.shards))
        if self._options.kind.class_weight and lacks_means(task, shard):
            # What fills the gaps of new rows is otherwise taken from the moments, which are class-weighted.
            shard = dataclasses.replace(shard, schema=fill_gaps(shard.schema, shard.parts, context.group))
        moments = measure_for(self._options.kind, shard.schema, shard.parts["train"], context.group)
        self.evaluator = Evaluator(task, context, shard, moments, saved.progress if saved else None)
        if task.shards:
            self.save_shard()  # the sweep's other trials wait for it
        self.progress, self.algorithm = self.evaluator.progress, self.evaluator.learner.algorithm
        self._objective = self.evaluator.objective
        self._folds = self._make_folds()
        fits = _FITS_OF_A_PATH if self._options.searches_l2 else 1
        self._most_rounds = self._options.max_rounds or fits * (self.algorithm.most_rounds or 0) or None
        self.best_model: Vector | None = saved.best_model if saved else None  # a snapshot, by the validation loss
        self._saved_state: State | None = None
        if restored and saved:
            self.state = self._resume(restored, saved)
        else:
            self.state = self._folds.init() if self._folds else self.evaluator.learner.init(context.group)
            if context.generation.checkpoint:
                self.progress.notes.append("No checkpoint could be read, so training began again.")

    def _make_folds(self) -> Folds | None:
        options = self._options
        if not (options.folds or options.searches_l2):
            return None
        kind = load_class("lambdaml.tasks.train.penalty_path:PenaltyPath") if options.searches_l2 else Folds
        folds: Folds = kind(self.evaluator, self._group, options.folds or 1)
        return folds

    def _resume(self, restored: Restored, saved: TrainCheckpoint) -> State:
        state, workers = saved.state, self._group.workers
        self._objective.restore(saved.own_state, self._group, is_resized=restored.workers != workers)
        if self._folds:
            self._folds.restore(saved.folds, is_resized=restored.workers != workers)
        if restored.workers != workers:
            self.progress.earlier_objective = None  # it was that of other rows
            note = (
                f"It went from {restored.workers} to {counted(workers, 'workers')} after "
                f"{counted(state.epoch, self.algorithm.unit)}, keeping the global model."
            )
            if lost := self.algorithm.lost_by_resizing:
                note += f" {lost} were reset."
            self.progress.notes.append(note)
        elif self.algorithm.can_resume(state):
            self._saved_state = state
            return state
        return self.evaluator.learner.init(self._group, state.model, state.epoch)

    def run(self) -> Outcome:
        context = self._context
        context.set_phase("training")
        while not (reason := self._reason_to_end() or context.should_stop(self.checkpoint, self._cache.unsaved_bytes)):
            before, rounds, full_rounds = self.state, context.rounds, context.full_rounds
            self.step()
            self.progress.objective = None  # it was that of the model before this step
            if context.rounds > rounds:
                self.progress.algorithm_rounds += 1
            is_shared = context.full_rounds > full_rounds  # else no rank knows more of the global model than before
            self._note_late_objective(before)
            if is_shared:
                self._review(self.state.epoch - before.epoch)
        if reason.state == "running":
            return Outcome(reason, self._report().to_dict())
        context.set_phase("saving")
        if reason.state == "succeeded" and reason not in (CONVERGED, UNPROVED):
            self.checkpoint(with_shard=False)  # for ``resume``
        return self._finish(reason)

    def step(self) -> None:
        assert isinstance(self.algorithm, Synchronous)
        if self._folds:
            self.state, self._saved_state = self._folds.step(self.state), None
        else:
            self.state = self.algorithm.round(self.state, self._objective, self._group)
        self.evaluator.check_finite(self.state.loss)

    def save_shard(self) -> None:
        self._cache.save(self.evaluator.shard)

    def checkpoint(self, *, with_shard: bool = True) -> None:
        if with_shard:
            self.save_shard()
        # Saving the same state again would count as progress, and a job that always dies here would never fail.
        if self.state is self._saved_state:
            return
        self._saved_state = self.state
        progress = replace(self.progress, rounds=self.progress.rounds + self._context.rounds + 1)
        folds = self._folds.save() if self._folds else ()
        checkpoint = TrainCheckpoint(progress, self.state, self.best_model, self._objective.own_state(), folds).encode()
        self._context.checkpoint(checkpoint, replicated=self.algorithm.replicated and not self._objective.has_own_state)

    def _reason_to_end(self) -> StopReason | None:
        if not self._has_pending_folds:
            if self.state.converged:
                return CONVERGED
            if reason := self.progress.early_stop(self._options):
                return reason
            if self.algorithm.finished(self.state):
                has_run = ran_all_epochs(self.algorithm, self.state.epoch)
                return UNPROVED if self.algorithm.tests_convergence else has_run
        return MAX_ROUNDS if self._most_rounds and self.progress.algorithm_rounds >= self._most_rounds else None

    @property
    def _has_pending_folds(self) -> bool:
        return bool(self._folds and self._folds.is_pending)

    @property
    def _is_choosing_l2(self) -> bool:
        return self._options.searches_l2 and self._has_pending_folds

    def _note_late_objective(self, before: State) -> None:
        """Note the objective at ``LATE_SHARE`` of the steps, to tell at the end whether it was still falling."""
        steps = self.algorithm.planned_steps(self._objective)
        if steps and before.step <= LATE_SHARE * steps < self.state.step:
            share = self.evaluator.share_of_objective(before.model)
            self.progress.earlier_objective = float(self._group.all_reduce(np.array(share)))

    def _review(self, new_epochs: int) -> None:
        """Score a new epoch's model as far as the options need, and show the progress."""
        evaluator, state, context = self.evaluator, self.state, self._context
        if new_epochs > 0:
            snapshot, losses = None, {}
            if parts := parts_to_review(self._options, knows_objective=self.algorithm.exact_loss):
                snapshot = self._objective.snapshot(state.model, self._group)
                losses = evaluator.losses(snapshot, parts, self._group.all_reduce(evaluator.tally(snapshot, parts)))
            objective = losses.get("train", state.loss if self.algorithm.exact_loss else None)
            if self.progress.review(objective, losses.get("validation"), new_epochs):
                self.best_model = snapshot
        score = partial(evaluator.tally_sample, state.model)
        context.tracer.note(self.progress.rounds + context.rounds, state.epoch, state.loss, score)
        if context.rank == 0:
            context.report(self._report().to_dict())

    def _report(self) -> Report:
        return self.evaluator.report(self._context.rounds, self.state.epoch, self.state.loss)

    def _finish(self, reason: StopReason) -> Outcome:
        """Save the model and score it. Scoring comes second, so the others wait for the save in a collective."""
        evaluator, state = self.evaluator, self.state
        snapshot, distance = self._final_model()
        is_optimum = state.converged and self.best_model is None and not self._is_choosing_l2
        if is_optimum and state.loss is not None:
            self._objective.note_optimum(state.model, state.loss, self.algorithm.hessian(state), self._group)
        if self._group.rank == 0:
            evaluator.save_model(snapshot)
        share = evaluator.share_of_objective(state.model) if self.progress.earlier_objective else 0.0
        folds = None if self._is_choosing_l2 else self._folds
        are_folds_scored = self._options.folds or (self._options.validation and not self._options.validation_files)
        scoring = evaluator.start_scoring(
            snapshot, self._context, folds.summarise() if folds and are_folds_scored else ()
        )
        tallies = scoring.tallies()
        if self._group.rank > 0:
            self._merge(scoring.tree)  # before the round, so that rank 0 then finds its children's files at once
        sums = self._group.all_reduce(np.append(tallies, share))
        totals, earlier = sums[:-1].reshape(len(evaluator.parts), -1), self.progress.earlier_objective or 0.0
        report = evaluator.final_report(self._context.rounds, state.epoch, snapshot, totals)
        if self._group.rank == 0:
            self._merge(scoring.tree)
            report = evaluator.with_scores(report, scoring)
        warnings = [*report.warnings]
        if not is_optimum:
            warnings += warn_of_ending(self.algorithm, reason, self._most_rounds, state.epoch, earlier, sums[-1])
        warnings += folds.warnings() if folds else []
        converged = self._has_converged(report)
        if reason is CONVERGED and not converged and self.best_model is not None:
            text = "The objective reached its minimum. The model with the best validation loss is kept."
            reason = replace(reason, text=text)
        elif reason in (CONVERGED, UNPROVED) and not converged:
            reason = UNPROVED
            warnings.insert(0, self._advise_on_gap(report))  # it may be the cause of the others
        report = replace(report, converged=converged, replica_distance=distance, warnings=warnings)
        return Outcome(reason, report.to_dict())

    def _merge(self, tree: MergeTree) -> None:
        """As in a collective, the monitor ends the wait if a child has died."""
        started = time.monotonic()
        while not tree.merge(timeout=0.2, waited=time.monotonic() - started):
            self._context.check()
        tree.delete_merged()

    def _final_model(self) -> tuple[Vector, float | None]:
        """The snapshot to save, and how far from it the replicas ended."""
        assert isinstance(self.algorithm, Synchronous)
        if self.progress.early_stop(self._options) is TARGET_LOSS:
            self.best_model = None
            return self._objective.snapshot(self.state.model, self._group), None  # the very model that reached it
        if self.best_model is not None:
            return self.best_model, None
        x, distance = self.algorithm.conclude(self.state, self._objective, self._group)
        return self._objective.snapshot(x, self._group), distance

    def _has_converged(self, report: Report) -> bool | None:
        """A proof counts only if it covers the saved model, as that was scored."""
        if not self.algorithm.tests_convergence:
            return None
        if self._is_choosing_l2:
            return False
        bound, value = self.algorithm.lower_bound(self.state), report.objective
        if bound is None or value is None:
            return self.state.converged and self.best_model is None
        return bool(self.state.converged and value - bound <= self.algorithm.allowed_gap(value, self._objective))

    def _advise_on_gap(self, report: Report) -> str:
        remedies = ["remove codes for missing values, such as 1e30, from the data", "drop nearly identical columns"]
        remedies.append("raise --l2" if np.any(self._objective.ridge) else "add a penalty with --l2")
        most_for_newton = algorithm_class("newton").most_parameters or 0
        if self.progress.algorithm != "newton" and self._objective.size <= most_for_newton:
            remedies.insert(0, "use --algorithm newton")
        return (
            f"The objective is {report.objective:.6g}, and the optimum may be as low as "
            f"{self.algorithm.lower_bound(self.state) or 0:.6g}. To close that gap, {', or '.join(remedies)}."
        )
