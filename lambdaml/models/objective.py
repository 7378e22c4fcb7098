"""What an algorithm knows about the model and the data."""

from abc import ABC, abstractmethod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lambdaml.sync.group import Group

Vector: TypeAlias = NDArray[np.float64]


class Objective(ABC):
    """``sum of losses / total_rows + penalty(x)``, of which this worker holds ``rows`` losses.

    Losses come as sums, not means, so that adding them over workers weighs every row alike.
    """

    size: int
    rows: int
    total_rows: int
    shard_rows: list[int]
    largest_shard: int
    ridge: Vector  # each coordinate's L2 weight
    lasso: Vector | None  # and its L1 weight

    @abstractmethod
    def initial(self) -> Vector:
        """The starting point, the same on every rank."""

    @abstractmethod
    def loss_gradient(self, x: Vector, batch: NDArray[np.intp] | None = None) -> tuple[float, Vector]:
        """The summed loss and its gradient, without the penalty, over these rows or the whole shard."""

    @abstractmethod
    def loss_gradient_hessian(self, x: Vector) -> tuple[float, Vector, Vector]:
        """The same over the whole shard, with the Hessian."""

    @abstractmethod
    def safe_lr(self, group: Group, batch_rows: int | None, *, local: bool) -> float:
        """A step that is stable for batches of that size (None: all rows), joint or on each shard alone."""

    def penalty(self, x: Vector) -> float:
        l1 = 0.0 if self.lasso is None else self.lasso @ np.abs(x)
        return float((self.ridge * x) @ x / 2 + l1)
