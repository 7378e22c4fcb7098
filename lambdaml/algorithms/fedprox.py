"""Model averaging with a proximal term."""

from collections.abc import Callable
from dataclasses import dataclass

from lambdaml.algorithms.base import State
from lambdaml.algorithms.model_avg import ModelAvg
from lambdaml.models.objective import Objective, Vector
from lambdaml.sync.group import Group


@dataclass(frozen=True, kw_only=True)
class FedProx(ModelAvg):
    """Model averaging whose local gradient is ``g + mu (x_i - x)``, where ``x`` is the round's start.

    That keeps replicas on unlike shards nearer to each other. With ``mu`` 0 it is model averaging.

    Li et al., "Federated optimization in heterogeneous networks", 2020.
    """

    mu: float = 0.01

    def default_lr(self, objective: Objective, group: Group) -> float:
        lr = super().default_lr(objective, group)
        return lr / (1 + lr * self.mu)  # the term adds mu to the curvature

    def pull(self, state: State) -> Callable[[Vector], Vector] | None:
        return (lambda x: self.mu * (x - state.model)) if self.mu else None
