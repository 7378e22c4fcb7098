"""The subproblem of a Newton step."""

import numpy as np

from lambdaml.algorithms.base import soft_threshold
from lambdaml.models.objective import Vector

# Keeps the system solvable: softmax's intercepts, and constant or collinear columns, make it singular.
_DAMPING = 1e-10
_SWEEPS = 200
_PROXIMAL_STEPS = 20


def minimise_quadratic(hessian: Vector, gradient: Vector, start: Vector, lasso: Vector | None) -> Vector:
    """The ``x`` that minimises ``gradient . d + d . hessian d / 2 + lasso . |x|``, where ``d = x - start``."""
    # With a unit diagonal, one damping suits every coordinate.
    diagonal = np.diag(hessian)
    flat = diagonal <= 1e-30 * diagonal.max()
    scale = np.sqrt(np.where(flat, diagonal.max() if diagonal.max() > 0 else 1.0, diagonal))
    unit = hessian / scale / scale[:, None]
    np.fill_diagonal(unit, 1 + _DAMPING)
    if lasso is None:
        step: Vector = np.linalg.solve(unit, gradient / scale) / scale
        return start - step
    return _Lasso(unit, gradient / scale, start * scale, lasso / scale).solve() / scale


class _Lasso:
    """Proximal gradient steps find which coordinates are not zero; a solve on those then moves them far."""

    def __init__(self, hessian: Vector, gradient: Vector, start: Vector, weights: Vector) -> None:
        self._hessian, self._gradient, self._start, self._weights = hessian, gradient, start, weights

    def solve(self) -> Vector:
        step = 1 / np.abs(self._hessian).sum(axis=1)  # a diagonal that bounds the Hessian from above
        x, value = self._start, 0.0
        for _ in range(_SWEEPS):
            for _ in range(_PROXIMAL_STEPS):
                x = soft_threshold(x - step * self._slopes(x), step * self._weights)
            x = self._solve_support(x)
            previous, value = value, self._value(x)
            if previous - value <= 1e-6 * -value:
                break
        return x

    def _solve_support(self, x: Vector) -> Vector:
        """Head for the minimum at these signs. A coordinate that reaches zero on the way stays there."""
        free = np.flatnonzero((x != 0) | (self._weights == 0))
        inverse = np.linalg.inv(self._hessian[np.ix_(free, free)])
        signs, point = np.sign(x[free]) * (self._weights[free] > 0), x[free]
        move = -inverse @ (self._slopes(x)[free] + signs * self._weights[free])
        for _ in free:
            blocking = np.flatnonzero(signs * (point + move) < 0)
            if not blocking.size:
                point = point + move
                break
            shares = -point[blocking] / move[blocking]
            pinned, share = blocking[shares.argmin()], shares.min()
            point, move = point + share * move, (1 - share) * move
            # Pinning a coordinate changes the inverse and the remaining move by rank one.
            column = inverse[:, pinned].copy()
            if column[pinned] <= 0:
                break
            move -= column * (move[pinned] / column[pinned])
            inverse -= np.outer(column, column / column[pinned])
            inverse[pinned] = inverse[:, pinned] = point[pinned] = move[pinned] = signs[pinned] = 0
        moved = np.zeros_like(x)
        moved[free] = point
        return moved if self._value(moved) <= self._value(x) else x

    def _slopes(self, x: Vector) -> Vector:
        slopes: Vector = self._gradient + self._hessian @ (x - self._start)
        return slopes

    def _value(self, x: Vector) -> float:
        smooth = (self._gradient + self._slopes(x)) @ (x - self._start) / 2
        return float(smooth + self._weights @ (np.abs(x) - np.abs(self._start)))
