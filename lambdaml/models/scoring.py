"""A model's metrics. Training and ``evaluate`` both use this, so they agree."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.classes import UNKNOWN_CLASS
from lambdaml.data.dataset import Dataset, Matrix
from lambdaml.models.losses import loss_of
from lambdaml.models.model import Model, best_classes, kind_of, scores_of
from lambdaml.models.objective import Vector


def tally(model: Model, features: Matrix, targets: NDArray[Any]) -> Vector:
    """Rows, rows with a known label, their loss, and hits. Tallies add up over chunks and workers."""
    scores = scores_of(model, features)
    known: Any = targets != UNKNOWN_CLASS if model.classes else slice(None)
    loss = loss_of(kind_of(model), scores.shape[1])(scores[known], targets[known]).total
    hits = np.count_nonzero(best_classes(scores) == targets) if model.classes else 0
    return np.array([len(targets), len(targets[known]), loss, hits], np.float64)


def tally_all(model: Model, data: Dataset) -> Vector:
    return sum((tally(model, *chunk) for chunk in data.chunks(len(model.bias))), np.zeros(4))


def to_metrics(model: Model, totals: Vector) -> dict[str, float]:
    rows, known, loss, hits = totals.tolist()
    metrics = {"rows": int(rows)} | ({"loss": loss / known} if known else {})
    if rows:
        metrics |= {"accuracy": hits / rows} if model.classes else {"rmse": math.sqrt(2 * loss / rows)}
    return metrics


def note_unknown(name: str, totals: Vector) -> list[str]:
    if not (unknown := int(totals[0] - totals[1])):
        return []
    return [f"{unknown:,} rows of {name} have a label that training never saw. They count as wrong, with no loss."]
