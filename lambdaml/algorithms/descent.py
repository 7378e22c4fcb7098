"""The line search that Newton's method and L-BFGS share.

A round evaluates one trial point, whether the last was accepted or not. So every rank makes the same
calls even if their arithmetic differs in the last bit.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from lambdaml.algorithms.base import State, Synchronous
from lambdaml.models.objective import Objective, Vector
from lambdaml.sync.group import Group

_ARMIJO = 1e-4


@dataclass(frozen=True)
class Problem:
    """``weight`` times the summed loss, plus ``ridge/2 (x - anchor)^2`` and ``lasso |x|``, by coordinate."""

    weight: float
    ridge: Vector | float
    lasso: Vector | None = None
    anchor: Vector | float = 0.0


@dataclass(frozen=True, kw_only=True)
class Descent(Synchronous):
    exact_loss: ClassVar[bool] = True

    tol: float  # stop when the objective is predicted to fall by less than this share

    @abstractmethod
    def evaluate(self, x: Vector, objective: Objective) -> Vector:
        """The shard's summed loss, then its gradient, then whatever else ``direction`` needs."""

    @abstractmethod
    def direction(self, state: State, x: Vector, gradient: Vector, rest: Vector, problem: Problem) -> State:
        """Remember the ``direction`` to take from the accepted point ``x``, and the ``slope`` along it."""

    def constrain(self, trial: Vector, state: State, problem: Problem) -> Vector:
        return trial

    def init(self, model: Vector, epoch: int, objective: Objective, group: Group) -> State:
        return State(model, epoch=epoch).remember(trial=model)

    def round(self, state: State, objective: Objective, group: Group) -> State:
        sums = group.all_reduce(self.evaluate(state.memory["trial"], objective))
        return self.advance(state, sums, Problem(1 / objective.total_rows, objective.ridge, objective.lasso))

    def advance(self, state: State, sums: Vector, problem: Problem) -> State:
        """Accept or reject the trial at which ``sums`` were evaluated, and choose the next."""
        x = state.memory["trial"]
        sums = sums * problem.weight
        pull = problem.ridge * (x - problem.anchor)
        value = float(sums[0] + pull @ (x - problem.anchor) / 2)
        if problem.lasso is not None:
            value += float(problem.lasso @ np.abs(x))
        state = replace(state, step=state.step + 1, epoch=state.epoch + 1)
        if state.loss is None:
            if not np.isfinite(sums).all():
                return replace(state, loss=math.nan)
            state = state.remember(first_loss=value)
        elif not value <= state.loss + _ARMIJO * state.number("length") * state.number("slope"):
            return self._try(state, self._shorter(state, value - state.loss), problem)
        state = self.direction(state, x, sums[1 : 1 + x.size] + pull, sums[1 + x.size :], problem)
        return self._try(replace(state, model=x, loss=value), 1.0, problem)

    def _try(self, state: State, length: float, problem: Problem) -> State:
        assert state.loss is not None
        trial = self.constrain(state.model + length * state.memory["direction"], state, problem)
        # The floor ends the search where the data can be fitted perfectly and the objective nears zero.
        scale = max(state.loss, 1e-9 * state.number("first_loss"))
        gain = -length * state.number("slope") / 2
        settled = gain <= (self.tol if length == 1 else min(self.tol, 1e-14)) * scale
        return replace(state, converged=settled).remember(trial=trial, length=length)

    @staticmethod
    def _shorter(state: State, rise: float) -> float:
        """The lowest point of the parabola through what is known, kept within sane bounds."""
        length, slope = state.number("length"), state.number("slope")
        bend = rise - slope * length
        share = -slope * length / (2 * bend) if math.isfinite(bend) and bend > 0 else 0.1
        return length * min(max(share, 0.1), 0.5)
