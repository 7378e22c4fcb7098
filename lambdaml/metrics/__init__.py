"""A model's scores. A new one is a subclass of ``Metric`` and an entry in ``METRICS``.

The command imports this module, so it does not import NumPy.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from lambdaml.errors import by_count, counted

if TYPE_CHECKING:
    from lambdaml.metrics.summary import Summary

Scores: TypeAlias = dict[str, Any]  # by name: numbers, and the confusion matrix as a list of rows

MOST_CLASSES_IN_DETAIL = 100  # for more, there is no AUC, average precision or confusion matrix
_RANKED_CLASSES = f"rows of two classes or more, and a model with at most {MOST_CLASSES_IN_DETAIL}"


class Predictions(NamedTuple):
    """A model's predictions for some rows, with their labels and loss."""

    values: Any  # an array of each row's class position, value or cluster
    targets: Any
    weights: Any  # how much each row counts
    loss: float  # summed over the rows


class Metric(ABC):
    name: str
    labels: tuple[str, ...]  # to which it applies: "classes", "numbers" or "none"
    is_better_higher = True
    can_rank = True  # whether it is one number that can rank the trials of a sweep
    needs: str | None = None  # what the rows must have for it to be defined, as a message says it
    form = ".4f"  # for people to read

    @abstractmethod
    def compute(self, summary: "Summary") -> Any:
        """The score of at least one row, or None where it is undefined."""


class RowSum(Metric):
    """A score that needs only a sum over the rows. A ``Summary`` keeps that sum for it."""

    is_mean = True  # else it grows with the rows, and a sample does not estimate it

    @abstractmethod
    def update(self, predictions: Predictions) -> float:
        """The sum for these rows."""

    def from_sum(self, total: float, weight: float) -> float:
        return total / weight

    def compute(self, summary: "Summary") -> float:
        return self.from_sum(summary.sum_for(self), summary.weight)


class Accuracy(RowSum):
    name, labels = "accuracy", ("classes",)

    def update(self, predictions: Predictions) -> float:
        return float(predictions.weights @ (predictions.values == predictions.targets))


class RootMeanSquaredError(RowSum):
    name, labels, is_better_higher, form = "rmse", ("numbers",), False, ".6g"

    def update(self, predictions: Predictions) -> float:
        return float(predictions.weights @ (predictions.values - predictions.targets) ** 2)

    def from_sum(self, total: float, weight: float) -> float:
        return math.sqrt(total / weight)


class MeanAbsoluteError(RowSum):
    name, labels, is_better_higher, form = "mae", ("numbers",), False, ".6g"

    def update(self, predictions: Predictions) -> float:
        return float(predictions.weights @ abs(predictions.values - predictions.targets))


class Inertia(RowSum):
    name, labels, is_better_higher, form = "inertia", ("none",), False, ".8g"
    is_mean = can_rank = False

    def update(self, predictions: Predictions) -> float:
        return predictions.loss

    def from_sum(self, total: float, weight: float) -> float:
        return total


class R2(Metric):
    name, labels, needs = "r2", ("numbers",), "labels that differ"

    def compute(self, summary: "Summary") -> float | None:
        squares = summary.spread.squares
        return 1 - summary.sum_for(BY_LABELS["numbers"]) / squares if squares else None


class AreaUnderRoc(Metric):
    name, labels, needs = "auc", ("classes",), _RANKED_CLASSES

    def compute(self, summary: "Summary") -> float | None:
        return _mean([curve.auc() for curve in summary.curves.values()])


class AveragePrecision(Metric):
    name, labels, needs = "average_precision", ("classes",), _RANKED_CLASSES

    def compute(self, summary: "Summary") -> float | None:
        return _mean([curve.average_precision() for curve in summary.curves.values()])


class Precision(Metric):
    name, labels = "precision", ("classes",)

    def compute(self, summary: "Summary") -> float | None:
        return _mean([_share(each.right, each.predicted) for each in summary.class_counts()])


class Recall(Metric):
    name, labels = "recall", ("classes",)

    def compute(self, summary: "Summary") -> float | None:
        return _mean([_share(each.right, each.actual) for each in summary.class_counts()])


class F1(Metric):
    name, labels = "f1", ("classes",)

    def compute(self, summary: "Summary") -> float | None:
        return _mean([_share(2 * each.right, each.actual + each.predicted) for each in summary.class_counts()])


class Confusion(Metric):
    name, labels, can_rank = "confusion", ("classes",), False

    def compute(self, summary: "Summary") -> list[list[float]] | None:
        """A row for each actual class, and a column for each predicted one."""
        if summary.classes > MOST_CLASSES_IN_DETAIL:
            return None
        return [[int(cell) if cell.is_integer() else cell for cell in row] for row in summary.confusion.total.tolist()]


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


# For each kind of label, the score that is cheap enough to follow from epoch to epoch.
BY_LABELS: dict[str, RowSum] = {"classes": Accuracy(), "numbers": RootMeanSquaredError(), "none": Inertia()}
METRICS: tuple[Metric, ...] = (
    *BY_LABELS.values(),
    AreaUnderRoc(),
    AveragePrecision(),
    Precision(),
    Recall(),
    F1(),
    Confusion(),
    R2(),
    MeanAbsoluteError(),
)


class Tally(NamedTuple):
    """The sums for the loss and the score of ``BY_LABELS``. As arrays, they add up. Traces store them in this order."""

    rows: float
    known_rows: float  # whose label training saw. Only these have a loss
    loss: float
    metric: float
    weight: float  # of all rows, for the metric
    loss_weight: float  # of the known rows, with their classes' weights

    @classmethod
    def of(cls, total: Sequence[float]) -> "Tally":
        """The traces of version 1 lack the weights, which are then the rows."""
        return cls(*map(float, (*total, *total[:2])[: len(cls._fields)]))

    @property
    def mean_loss(self) -> float:
        return self.loss / self.loss_weight


def compute_scores(total: Sequence[float], metric: RowSum) -> Scores:
    """The scores that a tally holds."""
    tally = Tally.of(total)
    scores: Scores = {"rows": int(tally.rows)}
    if tally.known_rows:
        scores["loss"] = tally.mean_loss
    if tally.rows:
        scores[metric.name] = metric.from_sum(tally.metric, tally.weight)
    return scores


def note_unknown_labels(name: str, total: Sequence[float]) -> list[str]:
    tally = Tally(*total)
    if not (unknown := int(tally.rows - tally.known_rows)):
        return []
    rows = f"{counted(unknown, 'rows')} of {name} {by_count(unknown, 'has', 'have')}"
    return [f"{rows} a label that training never saw. Such a row counts as wrong, with no loss."]
