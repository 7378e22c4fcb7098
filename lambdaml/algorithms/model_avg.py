"""Model averaging."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lambdaml.algorithms.base import State, Synchronous
from lambdaml.algorithms.sgd import Sgd
from lambdaml.models.objective import Objective, Vector
from lambdaml.sync.group import Group

# Steps in one call of ``round``, between which the worker may save its state and hand over.
_STEPS_AT_A_TIME = 32


@dataclass(frozen=True, kw_only=True)
class ModelAvg(Sgd, Synchronous):
    """Local SGD, or FedAvg: ``local_steps`` steps alone, by default an epoch, then the mean of the models.

    The mean weighs each worker by the rows that it has seen. One local step equals gradient averaging;
    more stop short of the optimum on unlike shards, less so as the learning rate falls.

    McMahan et al., "Communication-efficient learning of deep networks from decentralized data", 2017.
    """

    replicated: ClassVar[bool] = False

    local_steps: int | None = None

    def steps_alone(self) -> bool:
        return self.local_steps != 1

    def init(self, model: Vector, epoch: int, objective: Objective, group: Group) -> State:
        return super().init(model, epoch, objective, group).remember(replica=model, unsent=np.zeros(2))

    def round(self, state: State, objective: Objective, group: Group) -> State:
        batches = self.batches(objective)
        period = self.local_steps or batches
        # Counted over the whole run, so that epochs shorter than the period still meet it.
        due = min(state.step + period - state.step % period, self.epochs * batches)
        state = self.take_local_steps(state, min(due - state.step, _STEPS_AT_A_TIME), objective, group.rank)
        if state.step < due:
            return state
        unsent = state.memory["unsent"]
        sums = group.all_reduce(np.concatenate((unsent, unsent[1] * state.memory["replica"])))
        model = sums[2:] / sums[1]
        return self.publish(state.remember(replica=model, unsent=np.zeros(2)), model, sums[:2], objective)
