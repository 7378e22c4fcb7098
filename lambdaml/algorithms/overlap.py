"""Local steps that are pulled towards an anchor, which follows in the background."""

from dataclasses import dataclass

from lambdaml.algorithms.base import State
from lambdaml.algorithms.cocod import Cocod
from lambdaml.models.objective import Objective
from lambdaml.sync.group import Group


@dataclass(frozen=True, kw_only=True)
class Overlap(Cocod):
    """Every ``local_steps`` steps: ``x_i = (1 - alpha) x_i + alpha z``, and start ``avg(x_i)`` in the background.

    It is collected before the next pull: ``v = b v + avg - z; z += v``, with ``outer_momentum`` b. The saved
    model is the mean of the replicas.

    Wang, Liang and Joshi, "Overlap Local-SGD", 2020.
    """

    local_steps: int = 2
    alpha: float = 0.6
    outer_momentum: float = 0.7

    def round(self, state: State, objective: Objective, group: Group) -> State:
        anchor, replica = state.model, state.memory["replica"]
        pulled = state.remember(replica=replica + self.alpha * (anchor - replica))
        stepped, mean, loss_and_rows = self.steps_beside_mean(pulled, objective, group)
        velocity = self.outer_momentum * state.memory.get("outer_velocity", 0) + (mean - anchor)
        return self.publish(stepped.remember(outer_velocity=velocity), anchor + velocity, loss_and_rows, objective)
