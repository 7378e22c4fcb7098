"""What the stochastic algorithms share: batches, the learning rate, momentum and local steps."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lambdaml.algorithms.base import Algorithm, State
from lambdaml.models.objective import Objective, Vector
from lambdaml.sync.group import Group


@lru_cache(maxsize=1)
def _order(seed: int, rank: int, epoch: int, rows: int) -> NDArray[np.intp]:
    return np.random.default_rng([seed, rank, epoch]).permutation(rows)


@dataclass(frozen=True, kw_only=True)
class Sgd(Algorithm):
    epochs: int = 10
    batch_size: int | Literal["full"] = 256
    lr: float | None = None
    momentum: float = 0.0
    lr_schedule: str | None = None
    lr_decay: float | None = None
    lr_step: int = 5
    seed: int = 0

    def steps_alone(self) -> bool:
        """Whether a worker takes steps on its own gradients only."""
        return False

    def default_lr(self, objective: Objective, group: Group) -> float:
        batches, rows = self.batches(objective), objective.largest_shard if self.steps_alone() else objective.total_rows
        return objective.safe_lr(group, None if batches == 1 else rows // batches, local=self.steps_alone())

    def init(self, model: Vector, epoch: int, objective: Objective, group: Group) -> State:
        lr, batches = self.lr or (1 - self.momentum) * self.default_lr(objective, group), self.batches(objective)
        state = State(model, step=epoch * batches, epoch=epoch)
        return state.remember(lr=lr, velocity=np.zeros(model.size if self.momentum else 0), seen=np.zeros(2))

    def finished(self, state: State) -> bool:
        return state.epoch >= self.epochs

    def batches(self, objective: Objective) -> int:
        """An epoch's batches. Every worker has as many, so a smaller shard has smaller ones."""
        return 1 if self.batch_size == "full" else -(-objective.largest_shard // self.batch_size)

    def batch_sums(self, x: Vector, step: int, objective: Objective, rank: int) -> tuple[float, Vector, int]:
        """The summed loss and gradient of this step's batch, and its rows."""
        batches, rows = self.batches(objective), objective.rows
        if batches == 1:
            return *objective.loss_gradient(x), rows
        epoch, index = divmod(step, batches)
        batch = _order(self.seed, rank, epoch, rows)[rows * index // batches : rows * (index + 1) // batches]
        return *objective.loss_gradient(x, batch), len(batch)

    def rate(self, state: State, epoch: int) -> float:
        schedule = self.lr_schedule or ("exponential" if self.lr_decay else "constant")
        if schedule == "step":
            return state.number("lr") * (self.lr_decay or 0.1) ** (epoch // self.lr_step)
        return state.number("lr") * (1.0 if schedule == "constant" else (self.lr_decay or 0.9) ** epoch)

    def descend(self, x: Vector, velocity: Vector, gradient: Vector, lr: float) -> tuple[Vector, Vector]:
        """One step, with momentum as PyTorch has it."""
        if self.momentum:
            gradient = velocity = self.momentum * velocity + gradient
        return x - lr * gradient, velocity

    def take_local_steps(self, state: State, count: int, objective: Objective, rank: int, weight: float = 1.0) -> State:
        """Move ``replica`` on this worker's batches, and add their loss and rows to ``unsent``."""
        x, velocity, unsent = state.memory["replica"], state.memory["velocity"], state.memory["unsent"]
        for step in range(state.step, state.step + count):
            loss, gradient, rows = self.batch_sums(x, step, objective, rank)
            if rows:
                lr = self.rate(state, step // self.batches(objective))
                x, velocity = self.descend(x, velocity, gradient / (rows / weight) + objective.ridge * x, lr)
                unsent = np.add(unsent, (loss, rows))
        return replace(state, step=state.step + count).remember(replica=x, velocity=velocity, unsent=unsent)

    def publish(self, state: State, model: Vector, loss_and_rows: Vector, objective: Objective) -> State:
        """Take a new global model. Its loss is estimated by the batches of the epoch so far."""
        seen, epoch = state.memory["seen"] + loss_and_rows, state.step // self.batches(objective)
        loss = float(seen[0] / seen[1]) + objective.penalty(model)
        return replace(state, model=model, loss=loss, epoch=epoch).remember(seen=seen * (epoch == state.epoch))
