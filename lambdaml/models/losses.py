"""Losses of a linear model's scores. Scores have one row an example and one column an output."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lambdaml.models.objective import Vector

_FLIPS = np.array([[1.0], [-1.0]])  # by class: what turns a score into an error


class Terms(NamedTuple):
    """A row's Hessian in its scores is ``diag(curvature) - outer(coupling, coupling)``."""

    total: float
    slopes: Vector
    curvature: Vector
    coupling: Vector | None = None


class Loss(ABC):
    most_curvature: float
    bounded_slope: bool

    @abstractmethod
    def __call__(self, scores: Vector, targets: NDArray[Any]) -> Terms: ...

    def slopes(self, scores: Vector, targets: NDArray[Any]) -> tuple[float, Vector]:
        """Only the total and the slopes. It may overwrite the scores."""
        return self(scores, targets)[:2]


def _signs(targets: NDArray[Any], outputs: int) -> Vector:
    """+1 where a row is of the output's class, else -1. A lone output scores the second class."""
    signs: Vector = (targets[:, None] == (1 if outputs == 1 else np.arange(outputs))) * 2.0 - 1.0
    return signs


def softmax(scores: Vector) -> tuple[Vector, Vector]:
    """The probabilities, and the logarithm of each row's normaliser."""
    top = scores.max(axis=1, keepdims=True)
    powers = np.exp(scores - top)
    sums = powers.sum(axis=1, keepdims=True)
    powers /= sums
    return powers, (top + np.log(sums))[:, 0]


class Logistic(Loss):
    most_curvature = 0.25
    bounded_slope = True

    def __call__(self, scores: Vector, targets: NDArray[Any]) -> Terms:
        signs = _signs(targets, 1)
        errors = -signs * scores
        losses = np.maximum(errors, 0) + np.log1p(np.exp(-np.abs(errors)))
        wrong = np.exp(errors - losses)
        return Terms(float(losses.sum()), -signs * wrong, wrong * (1 - wrong))

    def slopes(self, scores: Vector, targets: NDArray[Any]) -> tuple[float, Vector]:
        # On a small batch, the number of array operations is all that counts.
        flips = _FLIPS.take(targets, axis=0)
        errors = np.multiply(scores, flips, out=scores)
        losses = np.abs(errors)
        np.log1p(np.exp(np.negative(losses, out=losses), out=losses), out=losses)
        losses += np.maximum(errors, 0.0)
        errors -= losses
        return float(np.add.reduce(losses, axis=None)), np.multiply(np.exp(errors, out=errors), flips, out=errors)


class Softmax(Loss):
    most_curvature = 0.5
    bounded_slope = True

    def __call__(self, scores: Vector, targets: NDArray[Any]) -> Terms:
        probabilities, normalisers = softmax(scores)
        truth = np.arange(len(targets)), targets
        slopes = probabilities.copy()
        slopes[truth] -= 1
        return Terms(float((normalisers - scores[truth]).sum()), slopes, probabilities, probabilities)


class SquaredHinge(Loss):
    most_curvature = 2.0
    bounded_slope = False

    def __call__(self, scores: Vector, targets: NDArray[Any]) -> Terms:
        signs = _signs(targets, scores.shape[1])
        shortfalls = np.maximum(1 - signs * scores, 0)
        return Terms(float(np.square(shortfalls).sum()), -2 * signs * shortfalls, 2 * np.sign(shortfalls))


class SquaredError(Loss):
    most_curvature = 1.0
    bounded_slope = False

    def __call__(self, scores: Vector, targets: NDArray[Any]) -> Terms:
        errors = scores - targets[:, None]
        return Terms(float(np.square(errors).sum() / 2), errors, np.ones_like(errors))


def loss_of(model: str, outputs: int) -> Loss:
    if model == "logistic":
        return Logistic() if outputs == 1 else Softmax()
    return SquaredHinge() if model == "svm" else SquaredError()
