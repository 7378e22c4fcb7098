"""What L-BFGS knows of the Hessian: its diagonal, a block for the widest columns, and its flat directions."""

import math
from collections.abc import Callable

import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.algorithms.objective import ConvexObjective, Indices, Vector
from lambdaml.algorithms.second_order.descent import Problem
from lambdaml.algorithms.second_order.duality import Curvature
from lambdaml.algorithms.second_order.quadratic import unit_diagonal
from lambdaml.sync.group import Group

_INDICATOR_VARIANCE = 0.25  # the most that a column of values from 0 to 1 can have
_LARGEST_BLOCK = 1024
_SLOW_STEPS = 24  # a problem that takes more is worth the largest block
_LEAST_CURVATURE = 1e-3  # of a scaled column
_LEAST_VARIANCE = 1e-9  # along a flat direction. Without a penalty, only rounding would decide the step


def block_columns(objective: ConvexObjective) -> Indices:
    """The columns of the exact block: all of a small model, else as many of the widest as a few passes pay for."""
    size = min(max(200, int(10 * math.sqrt(objective.size))), _LARGEST_BLOCK)
    return _widest_columns(objective, max(size // objective.outputs - 1, 0))


def _widest_columns(objective: ConvexObjective, count: int) -> Indices:
    variances = objective.variances
    if len(variances) <= count:
        return np.arange(len(variances))
    wide = np.flatnonzero(variances > _INDICATOR_VARIANCE)
    return np.sort(wide[np.argsort(-variances[wide], kind="stable")[:count]])


def measure_curvature(
    state: State, x: Vector, problem: Problem, objective: ConvexObjective, group: Group
) -> tuple[State, Curvature]:
    """A state that remembers the Hessian at ``x`` for ``preconditioner``, and the exact block. It takes one round."""
    columns = block_columns(objective)
    coordinates, (block, diagonal) = objective.coordinates(columns), objective.block_and_diagonal(x, columns)
    # An image's pixels for ten classes do not fit in one block. The mean of the classes' own blocks does.
    more = _widest_columns(objective, _LARGEST_BLOCK - 1)
    uses_mean = state.step > _SLOW_STEPS and len(more) > len(columns) and problem.lasso is None
    mean_block = objective.mean_block(x, more) if uses_mean else np.zeros((0, 0))
    sums = np.concatenate((block, mean_block, diagonal), axis=None)
    del diagonal  # a model may have millions of weights
    sums = group.all_reduce(sums)
    sums *= problem.weight
    summed_block, summed_mean, diagonal = np.split(sums, [block.size, block.size + mean_block.size])

    curvature = Curvature(columns, coordinates, summed_block.reshape(block.shape) + np.diag(problem.ridge[coordinates]))
    block, places = curvature.hessian, coordinates[None]
    if uses_mean:
        places = objective.coordinates(more).reshape(objective.outputs, -1)
        block = summed_mean.reshape(mean_block.shape) + np.diag(problem.ridge[places[0]])
    # Without an L2 penalty, a column whose rows are all beyond doubt has no curvature to limit its step.
    np.maximum(diagonal, _LEAST_CURVATURE, out=diagonal, where=problem.ridge == 0)
    diagonal += problem.ridge
    classes = objective.outputs if objective.is_softmax and problem.lasso is None else 0
    if problem.lasso is None and len(columns) < len(objective.variances):
        state = _remember_flat_directions(state, diagonal, problem, objective)
    return state.remember(block=block, coordinates=places, diagonal=diagonal, softmax_classes=classes), curvature


def _remember_flat_directions(state: State, diagonal: Vector, problem: Problem, objective: ConvexObjective) -> State:
    """Store the curvature along each flat direction. The Hessian's diagonal overstates it, which shortens steps."""
    if (flat := objective.flat_directions()) is None:
        return state
    of_penalty = np.bincount(flat.numbers, problem.ridge[: len(flat.moves)] * np.square(flat.moves))
    of_intercepts = diagonal.reshape(objective.outputs, -1)[:, -1:]
    curvatures = of_intercepts * (flat.variances + _LEAST_VARIANCE) + of_penalty
    return state.remember(flat_numbers=flat.numbers, flat_moves=flat.moves, flat_curvatures=curvatures)


def _add_flat_steps(result: Vector, vector: Vector, state: State) -> None:
    """Newton's step along each flat direction, output by output."""
    numbers, moves, curvatures = (state.memory[f"flat_{name}"] for name in ("numbers", "moves", "curvatures"))
    steps, gradients = (each.reshape(len(curvatures), -1)[:, :-1] for each in (result, vector))
    for step, gradient, curvature in zip(steps, gradients, curvatures, strict=True):
        step += moves * (np.bincount(numbers, moves * gradient) / curvature)[numbers]


def preconditioner(state: State, is_free: Vector) -> Callable[[Vector], Vector]:
    """Multiplies by the inverse of the remembered Hessian, restricted to the free coordinates."""
    if "block" not in state.memory:
        return np.copy
    kept = is_free[state.memory["coordinates"][0]]
    places = state.memory["coordinates"][:, kept]  # a row for each time that the block applies
    unit, scale = unit_diagonal(state.memory["block"][np.ix_(kept, kept)])

    def solve(vector: Vector) -> Vector:
        result: Vector = vector / state.memory["diagonal"]
        result[places] = np.linalg.solve(unit, (vector[places] / scale).T).T / scale
        if "flat_moves" in state.memory:
            _add_flat_steps(result, vector, state)
        if classes := state.count("softmax_classes"):
            # A move that all classes share changes only the penalty, and would take many steps to undo.
            by_class = result.reshape(classes, -1)
            by_class -= by_class.mean(axis=0)
        return result

    return solve
