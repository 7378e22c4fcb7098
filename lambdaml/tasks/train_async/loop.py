"""The training loop of the asynchronous algorithms. Any worker can do any part, so any may be replaced."""

import dataclasses
import math
import time
from functools import partial

import numpy as np
from msgspec.structs import replace

from lambdaml.algorithms.asynchronous.base import Asynchronous
from lambdaml.errors import SyncError
from lambdaml.runtime.context import Context
from lambdaml.runtime.documents import TIME_LIMIT, StopReason
from lambdaml.runtime.task import Outcome
from lambdaml.sync.centre import Centre, Update, open_centre
from lambdaml.tasks.train.options import TrainOptions
from lambdaml.tasks.train.progress import (
    LATE_SHARE,
    MAX_ROUNDS,
    PATIENCE,
    TrainCheckpoint,
    parts_to_review,
    ran_all_epochs,
    warn_of_ending,
)
from lambdaml.tasks.train.task import TrainTask
from lambdaml.tasks.train_async.control import Control, Setup, load_setup, set_up_together


def run(task: TrainTask, context: Context) -> Outcome:
    key = f"{context.channel_prefix}/{task.channel_keys[0]}"
    centre = open_centre(context.channel, key, context.group.workers, context.timeout, context.check)
    setup = load_setup(task, context) if context.is_replacement else set_up_together(task, context, centre)
    if context.invocation.is_proxy:
        return Outcome(StopReason("late", "running", f"Rank {context.rank} was late, and another prepared its shard."))
    outcome = AsyncLoop(context, setup, centre).run()
    if outcome.reason.state != "running":
        context.channel.delete([key])
    return outcome


class AsyncLoop:
    """The centre's count of batches is the only clock that the workers share."""

    def __init__(self, context: Context, setup: Setup, centre: Centre) -> None:
        self._context, self._rank, self._workers = context, context.rank, context.group.workers
        self._options: TrainOptions = context.options
        self._evaluator, self._first = setup.evaluator, setup.first
        self._centre, self._control = centre, Control(context)
        self._objective, algorithm = setup.evaluator.objective, setup.evaluator.learner.algorithm
        assert isinstance(algorithm, Asynchronous)
        self._algorithm = algorithm
        self._parts = parts_to_review(self._options, knows_objective=False)
        self._tick = 1.0 if context.record.is_remote else 0.05
        self._last_update = time.monotonic()
        self._scored: str | None = None  # the snapshot whose tallies this rank has posted
        self._absent: set[tuple[int, int]] = set()  # (rank, its sequence number) of those found not to be training
        self._earlier_share: float | None = None  # of the objective, at ``LATE_SHARE`` of the epochs

    def run(self) -> Outcome:
        """Only rank 0 returns the job's ending. The others go on until the generation ends, or their time is up."""
        context, last_poll, polled_epoch = self._context, -math.inf, -1
        context.tracer.count_as_waiting(lambda: self._centre.blocked_seconds)
        self._control.read()
        self._join()
        while not self._control.state.ending:
            is_new_epoch = self._state.epoch > polled_epoch
            if time.monotonic() - last_poll >= self._tick or (self._parts and is_new_epoch):
                self._poll(is_new_epoch=is_new_epoch)
                last_poll, polled_epoch = time.monotonic(), self._state.epoch
                continue
            context.check()
            if context.is_near_time_limit():
                return self._leave()
            if self._objective.rows and (reason := self._reason_to_end()):  # a snapshot needs rows
                self._propose_ending(reason)
                continue
            if self._objective.rows and not self._is_too_far_ahead():
                self._exchange()
                context.lap()
            else:
                self._wait_for_others()
                context.tracer.lap("wait")
            context.step_done()  # waiting counts too: it is no failure of this worker's
            if self._earlier_share is None and self._state.number("epochs_done") >= LATE_SHARE * self._algorithm.epochs:
                self._earlier_share = self._evaluator.share_of_objective(self._centre.read().values)
        return self._finish()

    def _join(self) -> None:
        self._context.set_phase("training" if self._objective.rows else "waiting")
        self._context.announce()  # first, or the others could mistake this rank for an absent one
        view = self._centre.read()
        sequence = int(view.sequences[self._rank])
        if self._algorithm.staleness and self._objective.rows:
            # Start level with the slowest rank, so that nobody waits for this one to catch up.
            others = self._ranks_in_training([rank for rank in range(self._workers) if rank != self._rank])
            sequence = max(sequence + 1, min((int(view.sequences[rank]) for rank in others), default=0))
            view = self._centre.apply(Update(self._rank, sequence, 0, np.zeros_like(view.values)))
        self._state = self._algorithm.join(self._first, view, sequence, self._objective, self._rank)

    def _exchange(self) -> None:
        self._state = self._algorithm.exchange(self._state, self._objective, self._centre, self._rank)
        self._evaluator.check_finite(self._state.loss)
        self._last_update = time.monotonic()

    def _ranks_in_training(self, ranks: list[int]) -> list[int]:
        beats = self._context.record.heartbeats(self._context.generation.number, ranks)
        return [rank for rank, beat in beats.items() if beat.state == "training"]

    def _is_too_far_ahead(self) -> bool:
        if not (staleness := self._algorithm.staleness):
            return False
        sequences = self._state.memory["sequences"].tolist()
        own = sequences[self._rank]
        behind = {(rank, sequence) for rank, sequence in enumerate(sequences) if own - sequence >= staleness}
        self._absent &= behind
        return bool(behind - self._absent)

    def _wait_for_others(self) -> None:
        time.sleep(min(max((time.monotonic() - self._last_update) / 4, self._tick / 50), self._tick))
        self._state = self._algorithm.observe(self._state, self._centre.read(), self._objective)

    def _reason_to_end(self) -> StopReason | None:
        if reason := self._context.should_stop_alone():
            return reason
        if self._algorithm.finished(self._state):
            return ran_all_epochs(self._algorithm, self._state.epoch)
        most, done = self._options.max_rounds, self._evaluator.progress.algorithm_rounds + self._rounds()
        return MAX_ROUNDS if most and done >= most else None

    def _rounds(self) -> int:
        """The updates of an average worker in this generation."""
        return self._state.count("updates") // self._workers

    def _propose_ending(self, reason: StopReason) -> None:
        if not (shared := self._control.read()).ending:
            snapshot = shared.best_snapshot or self._snapshot_centre()
            self._control.replace(replace(shared, ending=reason, snapshot=snapshot, epoch=self._state.epoch))

    def _snapshot_centre(self) -> str:
        return self._control.add_snapshot(self._objective.snapshot(self._centre.read().values, None))

    def _poll(self, *, is_new_epoch: bool) -> None:
        """Show the progress. Score the newest snapshot, or save a checkpoint, unless another worker already has."""
        control, state, now = self._control, self._state, time.time()
        control.read()
        report = self._evaluator.report(self._rounds(), state.epoch, state.loss)
        score = partial(self._evaluator.tally_sample, state.memory["replica"])
        self._context.tracer.note(report.rounds, state.epoch, state.loss, score)
        self._context.report(report.to_dict())
        if self._is_too_far_ahead():  # a rank that is not training must not hold this one back
            sequences = state.memory["sequences"].tolist()
            behind = [rank for rank, sequence in enumerate(sequences) if sequence < sequences[self._rank]]
            self._absent |= {(rank, sequences[rank]) for rank in {*behind} - {*self._ranks_in_training(behind)}}
        if self._parts and not control.state.ending:
            self._score()
            self._review()
        # A checkpoint waits for a new epoch, but at most for another --checkpoint-every.
        overdue = (now - (control.state.saved_at or self._context.generation.time)) / self._options.checkpoint_every
        is_due = overdue >= (1 if is_new_epoch else 2) and not control.state.ending
        if is_due and control.replace(replace(control.state, saved_at=now)):
            self._checkpoint()

    def _score(self) -> None:
        name = self._control.state.snapshot
        if self._scored != name and (snapshot := self._control.get_snapshot(name)) is not None:
            self._control.post_tallies(self._rank, self._evaluator.tally(snapshot, self._parts))
        self._scored = name

    def _review(self) -> None:
        """Once a later epoch has come and all ranks have scored the last snapshot, end or take a new one."""
        control, shared = self._control, self._control.state
        if self._state.epoch <= max(shared.epoch, self._first.epoch) or not self._objective.rows:
            return
        if shared.snapshot:
            if (totals := control.totals()) is None or (snapshot := control.get_snapshot(shared.snapshot)) is None:
                return
            losses, progress = self._evaluator.losses(snapshot, self._parts, totals), replace(shared.progress)
            new_epochs = shared.epoch - shared.reviewed_epoch
            is_best = progress.review(losses.get("train"), losses.get("validation"), new_epochs)
            best, ending = shared.snapshot if is_best else shared.best_snapshot, progress.early_stop(self._options)
            final = best if ending and ending.code == PATIENCE else shared.snapshot
            shared = replace(shared, progress=progress, reviewed_epoch=shared.epoch, best_snapshot=best)
            shared = replace(shared, ending=ending, snapshot=final)
        if not shared.ending:
            shared = replace(shared, snapshot=self._snapshot_centre(), epoch=self._state.epoch)
        control.replace(shared)

    def _checkpoint(self) -> None:
        view, shared, earlier = self._centre.read(), self._control.state, self._evaluator.progress
        if not view.batches.any():
            return  # nothing was trained, and a new checkpoint would count as progress
        epoch = self._algorithm.observe(self._state, view, self._objective).epoch
        step = epoch * self._algorithm.batches(self._objective)
        state = dataclasses.replace(self._first, model=view.values, step=step, epoch=epoch)
        best = self._control.get_snapshot(shared.best_snapshot)
        progress = replace(
            shared.progress,
            rounds=earlier.rounds + self._rounds(),
            algorithm_rounds=earlier.algorithm_rounds + self._rounds(),
            best_loss=None if best is None else shared.progress.best_loss,
            stale_epochs=shared.progress.stale_epochs + epoch - shared.reviewed_epoch,
        )
        checkpoint = TrainCheckpoint(progress, state, best, self._objective.own_state()).encode()
        self._context.checkpoint_alone(checkpoint, int(view.batches.sum()))

    def _leave(self) -> Outcome:
        return Outcome(replace(TIME_LIMIT, text=f"Rank {self._rank} neared its time limit."))

    def _finish(self) -> Outcome:
        context, shared, evaluator = self._context, self._control.state, self._evaluator
        assert shared.ending
        context.set_phase("saving")
        context.log(shared.ending.text)
        snapshot = self._control.get_snapshot(shared.snapshot)
        if snapshot is None:
            context.check()  # the job may have ended and been cleaned
            raise SyncError("The final model has been removed.")
        scoring = evaluator.start_scoring(snapshot, context)
        if self._earlier_share:
            scoring.shares.total += self._earlier_share, evaluator.share_of_objective(snapshot[: self._objective.size])
        context.announce()  # before passing the scores up, since rank 0 then adds up everyone's usage
        while not (is_merged := scoring.tree.merge()) or self._rank > 0:
            context.step_done()  # this worker's part is done
            if context.is_near_time_limit():
                return self._leave()
            context.wait_for_end(self._tick if is_merged else self._tick / 5)
        self._checkpoint()  # for ``resume``
        evaluator.save_model(snapshot)
        report = evaluator.final_report(self._rounds(), shared.epoch, snapshot, scoring.tallies())
        report = evaluator.with_scores(report, scoring)
        earlier, final = (0, 0) if shared.best_snapshot else scoring.shares.total
        warnings = warn_of_ending(
            self._algorithm, shared.ending, self._options.max_rounds, shared.epoch, earlier, final
        )
        report = replace(report, stale_epochs=shared.progress.stale_epochs, warnings=report.warnings + warnings)
        return Outcome(shared.ending, report.to_dict())
