"""The coordinates in which algorithms see a linear model. The data itself is never changed."""

from dataclasses import dataclass

import numpy as np

from lambdaml.data.dataset import Dataset
from lambdaml.models.objective import Vector
from lambdaml.sync.group import Group


@dataclass(frozen=True)
class Moments:
    shard_rows: list[int]
    mean: Vector
    variance: Vector
    target_mean: float
    target_variance: float


def measure(data: Dataset, group: Group) -> Moments:
    """Two rounds: a variance from one pass loses a column such as 10,000,000 and 10,000,001."""
    width = data.features.shape[1]
    sums, rows = np.zeros(width), np.zeros(group.workers)
    for features, _ in data.chunks():
        sums += np.ones(features.shape[0]) @ features
    rows[group.rank] = data.rows
    totals = group.all_reduce(np.concatenate((sums, [data.targets.sum(dtype=np.float64)], rows)))
    shard_rows = [int(count) for count in totals[width + 1 :]]
    count = max(1, sum(shard_rows))
    mean = totals[:width] / count
    squares = np.zeros(width)
    for features, _ in data.chunks():
        if data.is_sparse:
            zeros = features.shape[0] - np.bincount(features.indices, minlength=width)
            deviations = np.square(features.data - mean.take(features.indices))
            squares += np.bincount(features.indices, deviations, width) + zeros * mean * mean
        else:
            features -= mean
            squares += np.ones(len(features)) @ np.square(features, out=features)
    target_mean = totals[width] / count
    variances = group.all_reduce(np.append(squares, np.square(data.targets - target_mean).sum())) / count
    return Moments(shard_rows, mean, variances[:-1], target_mean, variances[-1])


@dataclass(frozen=True)
class Scaling:
    """A score is ``x[:-1] . (features - center) / scale + x[-1] + offset``."""

    center: Vector
    scale: Vector
    offset: float

    @staticmethod
    def standard(moments: Moments, least_variance: float, *, center_targets: bool) -> "Scaling":
        """``least_variance`` stands for the penalty, which would dwarf the loss along a feature that barely varies."""
        is_constant = moments.variance <= np.square(1e-12 * moments.mean)
        variance = np.where(is_constant, np.maximum(np.square(moments.mean), 1), moments.variance)
        return Scaling(moments.mean, np.sqrt(variance + least_variance), moments.target_mean * center_targets)

    @staticmethod
    def none(width: int) -> "Scaling":
        return Scaling(np.zeros(width), np.ones(width), 0.0)
