"""Gradient averaging."""

from dataclasses import dataclass, replace

import numpy as np

from lambdaml.algorithms.base import State, Synchronous
from lambdaml.algorithms.sgd import Sgd
from lambdaml.models.objective import Objective
from lambdaml.sync.group import Group


@dataclass(frozen=True, kw_only=True)
class GradAvg(Sgd, Synchronous):
    """Synchronous SGD: ``x -= lr * mean gradient``, over the rows of all workers' batches.

    A round is one step and all-reduces one gradient. It equals one worker on the joined batches,
    and with full batches it reaches the optimum.
    """

    def round(self, state: State, objective: Objective, group: Group) -> State:
        loss, gradient, rows = self.batch_sums(state.model, state.step, objective, group.rank)
        sums = group.all_reduce(np.concatenate(([loss, rows], gradient)))
        gradient = sums[2:] / sums[1] + objective.ridge * state.model
        lr = self.rate(state, state.epoch)
        model, velocity = self.descend(state.model, state.memory["velocity"], gradient, lr)
        state = replace(state, step=state.step + 1).remember(velocity=velocity)
        return self.publish(state, model, sums[:2], objective)
