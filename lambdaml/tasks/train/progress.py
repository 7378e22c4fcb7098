"""What training remembers beside the algorithm's state, the rules for ending it, and both as a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from lambdaml.algorithms.base import Algorithm, State
from lambdaml.algorithms.objective import Vector
from lambdaml.errors import counted
from lambdaml.runtime.checkpoints import Checkpoint
from lambdaml.runtime.documents import StopReason
from lambdaml.tasks.train.options import TrainOptions
from lambdaml.tensor_file import Arrays

CONVERGED = StopReason("converged", "succeeded", "It converged.")
UNPROVED = StopReason("unproved", "succeeded", "It could not prove that it reached the optimum.")
TARGET_LOSS = StopReason("target-loss", "succeeded", "It reached --target-loss.")
MAX_ROUNDS = StopReason("max-rounds", "succeeded", "It used all its rounds.")
PATIENCE, EPOCHS = "patience", "epochs"  # the codes of the reasons whose texts vary

LATE_SHARE = 0.75  # if the objective still falls after this share of SGD's steps, training ended too soon
_CLEAR_FALL = 0.02  # the share of the objective by which it must fall for that warning


class PathProgress(msgspec.Struct, kw_only=True):
    """Where ``--l2 auto`` stands."""

    l2: float  # with which the folds are being fitted
    is_chosen: bool = False
    losses: list[tuple[float, float]] = []  # each penalty so far, with its held-out loss


class Progress(msgspec.Struct, kw_only=True):
    """What the training loop remembers. It is the same on every rank."""

    algorithm: str
    defaults: dict[str, int] = {}  # options that were chosen from the data's size. They hold for the whole job
    algorithm_rounds: int = 0
    rounds: int = 0  # collectives of earlier generations
    notes: list[str] = []
    objective: float | None = None  # of the model that was just scored
    best_loss: float | None = None  # on the validation rows
    stale_epochs: int = 0  # since the validation loss last improved
    earlier_objective: float | None = None  # on a sample, at ``LATE_SHARE``
    path: PathProgress | None = None

    def review(self, objective: float | None, validation_loss: float | None, new_epochs: int) -> bool:
        """Take in a model's scores. Returns whether it is the best so far on the validation rows."""
        self.objective = objective
        if validation_loss is None:
            return False
        is_best = self.best_loss is None or validation_loss < self.best_loss
        self.best_loss = validation_loss if is_best else self.best_loss
        self.stale_epochs = 0 if is_best else self.stale_epochs + new_epochs
        return is_best

    def early_stop(self, options: TrainOptions) -> StopReason | None:
        """The rule for --target-loss and --patience."""
        if options.target_loss is not None and self.objective is not None and self.objective <= options.target_loss:
            return TARGET_LOSS
        if options.patience and self.best_loss is not None and self.stale_epochs >= options.patience:
            waited = counted(options.patience, options.unit)
            text = f"The validation loss did not improve for {waited}. The best model is kept."
            return StopReason(PATIENCE, "succeeded", text)
        return None


def parts_to_review(options: TrainOptions, *, knows_objective: bool) -> list[str]:
    """The parts of the data on which each epoch's model must be scored for ``Progress.early_stop``."""
    needed = {"train": options.target_loss is not None and not knows_objective, "validation": options.patience}
    return [part for part, is_needed in needed.items() if is_needed]


def ran_all_epochs(algorithm: Algorithm, epochs: int) -> StopReason:
    return StopReason(EPOCHS, "succeeded", algorithm.describe_work(epochs))


def warn_of_ending(
    algorithm: Algorithm, reason: StopReason, most_rounds: int | None, epochs: int, earlier: float, final: float
) -> list[str]:
    """``earlier`` and ``final`` are the objective on a sample: at ``LATE_SHARE``, or else 0, and at the end."""
    if reason.code == MAX_ROUNDS.code:
        return [f"{algorithm.describe_shortfall(epochs, most_rounds or 0)} Resume it with more --max-rounds."]
    if reason.code != EPOCHS or earlier <= 0 or final >= (1 - _CLEAR_FALL) * earlier:
        return []
    return [
        f"The objective was still falling: by {1 - final / earlier:.0%} over the last quarter of the {epochs} epochs. "
        "Resume the job with more --epochs."
    ]


class SavedFit(NamedTuple):
    state: State
    own_state: Arrays  # of the objective

    def encode(self, prefix: str) -> tuple[Arrays, dict[str, Any]]:
        state = self.state
        arrays = {"model": state.model} | {f"memory.{name}": array for name, array in state.memory.items()}
        arrays |= {f"own.{name}": array for name, array in self.own_state.items()}
        scalars = {"loss": state.loss, "step": state.step, "epoch": state.epoch, "converged": bool(state.converged)}
        return {prefix + name: array for name, array in arrays.items()}, scalars

    @classmethod
    def decode(cls, arrays: Arrays, scalars: Mapping[str, Any]) -> "SavedFit":
        return cls(State(arrays["model"], memory=_below("memory.", arrays), **scalars), _below("own.", arrays))


class TrainCheckpoint(NamedTuple):
    progress: Progress
    state: State
    best_model: Vector | None
    own_state: Arrays  # of the objective
    folds: Sequence[SavedFit] = ()

    def encode(self) -> Checkpoint:
        arrays, scalars = SavedFit(self.state, self.own_state).encode("")
        if self.best_model is not None:
            arrays["best_model"] = self.best_model
        for number, fit in enumerate(self.folds):
            more, of_fold = fit.encode(f"fold{number}.")
            arrays |= more
            scalars.setdefault("folds", []).append(of_fold)
        return Checkpoint(arrays, scalars, self.progress)

    @classmethod
    def decode(cls, checkpoint: Checkpoint) -> "TrainCheckpoint":
        arrays, scalars = checkpoint.arrays, dict(checkpoint.own)
        progress = msgspec.convert(checkpoint.shared, Progress)
        if checkpoint.shared.get("ending"):  # version 1 kept the ending and its rule, in place of the objective
            target, patience = checkpoint.shared["ending_rule"]
            progress.objective = None if patience and progress.stale_epochs >= patience else target
        folds = [
            SavedFit.decode(_below(f"fold{at}.", arrays), each) for at, each in enumerate(scalars.pop("folds", ()))
        ]
        state, own_state = SavedFit.decode(arrays, scalars)
        return cls(progress, state, arrays.get("best_model"), own_state, folds)


def _below(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
