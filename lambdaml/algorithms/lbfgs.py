"""L-BFGS."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lambdaml.algorithms.base import State, soft_threshold
from lambdaml.algorithms.descent import Descent, Problem
from lambdaml.models.objective import Objective, Vector


def _history(size: int) -> int:
    """More pairs save rounds; a large model cannot afford their memory."""
    return 40 if size <= 20_000 else 10 if size <= 1_000_000 else 5


@dataclass(frozen=True, kw_only=True)
class Lbfgs(Descent):
    """Limited-memory BFGS with a backtracking line search; with an L1 penalty, its orthant-wise form.

    A round all-reduces the loss and the gradient, and every rank runs the same recursion.

    Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.
    Andrew and Gao, "Scalable training of L1-regularized log-linear models", 2007.
    """

    most_rounds: ClassVar[int | None] = 5000

    tol: float = 1e-8

    def evaluate(self, x: Vector, objective: Objective) -> Vector:
        loss, gradient = objective.loss_gradient(x)
        return np.concatenate(([loss], gradient))

    def direction(self, state: State, x: Vector, gradient: Vector, rest: Vector, problem: Problem) -> State:
        history, pairs = _history(x.size), int(state.memory.get("pairs", 0))
        if "gradient" in state.memory:
            moved, bent = x - state.model, gradient - state.memory["gradient"]
            if moved @ bent > 1e-12 * np.linalg.norm(moved) * np.linalg.norm(bent):
                state = state.remember(**{f"moved{pairs % history}": moved, f"bent{pairs % history}": bent})
                pairs += 1
        slots = [pair % history for pair in range(max(0, pairs - history), pairs)]
        known = [(state.memory[f"moved{slot}"], state.memory[f"bent{slot}"]) for slot in slots]
        steepest = gradient
        if problem.lasso is not None:
            steepest = np.where(x == 0, soft_threshold(gradient, problem.lasso), gradient + problem.lasso * np.sign(x))
            # Curvature along the coordinates that stay at zero would only distort the step of the others.
            free = (x != 0) | (steepest != 0)
            known = [(moved * free, bent * free) for moved, bent in known]
        direction = -_apply_inverse(known, steepest)
        if problem.lasso is not None:
            direction[(x == 0) & (problem.lasso > 0) & (direction * steepest >= 0)] = 0
        return state.remember(gradient=gradient, pairs=pairs, direction=direction, slope=steepest @ direction)

    def constrain(self, trial: Vector, state: State, problem: Problem) -> Vector:
        if problem.lasso is None:
            return trial
        return np.where((trial * state.model < 0) & (problem.lasso > 0), 0.0, trial)


def _apply_inverse(known: list[tuple[Vector, Vector]], vector: Vector) -> Vector:
    """The two-loop recursion, over pairs from the oldest to the newest."""
    pairs = [(moved, bent, product) for moved, bent in known if (product := moved @ bent) > 0]
    result = vector.copy()
    shares = []
    for moved, bent, product in reversed(pairs):
        shares.append(moved @ result / product)
        result -= shares[-1] * bent
    if pairs:
        _, bent, product = pairs[-1]
        result *= product / (bent @ bent)
    for (moved, bent, product), share in zip(pairs, reversed(shares), strict=True):
        result += (share - bent @ result / product) * moved
    return result
