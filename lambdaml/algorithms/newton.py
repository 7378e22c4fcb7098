"""Newton's method."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.algorithms.descent import Descent, Problem
from lambdaml.algorithms.quadratic import minimise_quadratic
from lambdaml.models.objective import Objective, Vector


def hessian_is_cheap(objective: Objective) -> bool:
    """Small enough to send (4 MiB), and either tiny or about a second's work for the largest shard."""
    size = objective.size
    return size <= 200 or (size <= 1024 and objective.largest_shard * size * size <= 3e10)


@dataclass(frozen=True, kw_only=True)
class Newton(Descent):
    """Damped Newton steps with a backtracking line search; with an L1 penalty, proximal Newton.

    A round all-reduces the loss, the gradient and one triangle of the Hessian, and every rank solves
    the same step. It converges quadratically, whatever the features' scales.

    Lee, Sun and Saunders, "Proximal Newton-type methods for minimizing composite functions", 2014.
    """

    most_rounds: ClassVar[int | None] = 200

    tol: float = 1e-7

    def evaluate(self, x: Vector, objective: Objective) -> Vector:
        loss, gradient, hessian = objective.loss_gradient_hessian(x)
        return np.concatenate(([loss], gradient, hessian[np.tri(x.size, dtype=bool)]))

    def direction(self, state: State, x: Vector, gradient: Vector, rest: Vector, problem: Problem) -> State:
        hessian, lower = np.empty((x.size, x.size)), np.tri(x.size, dtype=bool)
        hessian[lower] = hessian.T[lower] = rest
        hessian[np.diag_indices(x.size)] += problem.ridge
        target = minimise_quadratic(hessian, gradient, x, problem.lasso)
        slope = gradient @ (target - x)
        if problem.lasso is not None:
            slope += problem.lasso @ (np.abs(target) - np.abs(x))
        return state.remember(direction=target - x, slope=min(float(slope), 0.0))
