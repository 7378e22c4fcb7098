"""Elastic averaging."""

from dataclasses import dataclass

import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.algorithms.periodic import STEPS_AT_A_TIME, Periodic
from lambdaml.algorithms.sgd import equal_weight
from lambdaml.models.objective import Objective
from lambdaml.sync.group import Group, sum_with_counts


@dataclass(frozen=True, kw_only=True)
class Easgd(Periodic):
    """Every ``local_steps`` steps: ``d_i = alpha (x_i - z); x_i -= d_i; z += sum(d_i)``.

    The exchange conserves ``z + sum(x_i)``. The model is ``z``, which stops short of the optimum on unlike
    shards. ``alpha`` is 0.9 over the workers by default.

    Zhang, Choromanska and LeCun, "Deep learning with elastic averaging SGD", 2015.
    """

    local_steps: int = 4
    alpha: float | None = None

    def round(self, state: State, objective: Objective, group: Group) -> State:
        left = self.steps_left(state, objective)
        state = self.take_local_steps(state, min(left, STEPS_AT_A_TIME), objective, group.rank, equal_weight(objective))
        if left > STEPS_AT_A_TIME:
            return state
        stretch = (self.alpha or 0.9 / group.workers) * (state.memory["replica"] - state.model)
        loss_and_rows, total = sum_with_counts(group, state.memory["unsent"], stretch, self.compress)
        state = state.remember(replica=state.memory["replica"] - stretch, unsent=np.zeros(2))
        return self.publish(state, state.model + total, loss_and_rows, objective)
