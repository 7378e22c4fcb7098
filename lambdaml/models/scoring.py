"""A model's metrics. Training and ``evaluate`` both use this, so they agree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.classes import UNKNOWN_CLASS
from lambdaml.data.dataset import Dataset, Matrix
from lambdaml.models.model import Model
from lambdaml.models.objective import Vector


def tally(model: Model, features: Matrix, targets: NDArray[Any]) -> Vector:
    """Rows, rows with a known label, their loss, and their score. Tallies add up over chunks and workers."""
    scores = model._scores(features)
    known: Any = targets != UNKNOWN_CLASS if model.classes else slice(None)
    loss = model._loss(scores[known], targets[known])
    return np.array([len(targets), len(targets[known]), loss, model._score(scores, targets)], np.float64)


def tally_all(model: Model, data: Dataset) -> Vector:
    return sum((tally(model, *chunk) for chunk in model._chunks(data)), np.zeros(4))


def to_metrics(model: Model, totals: Vector) -> dict[str, float]:
    rows, known, loss, score = totals.tolist()
    metrics = {"rows": int(rows)} | ({"loss": loss / known} if known else {})
    return metrics | (model._metrics(rows, score) if rows else {})


def note_unknown(name: str, totals: Vector) -> list[str]:
    if not (unknown := int(totals[0] - totals[1])):
        return []
    return [f"{unknown:,} rows of {name} have a label that training never saw. They count as wrong, with no loss."]
