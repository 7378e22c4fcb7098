"""Gradient boosting. Each step adds a tree, or one for each class.

Ke et al., "LightGBM: a highly efficient gradient boosting decision tree", 2017.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from lambdaml.algorithms.base import Demand, JobSize, State, Synchronous
from lambdaml.algorithms.objective import Objective, Vector
from lambdaml.errors import counted
from lambdaml.options import POSITIVE, option
from lambdaml.sync.group import Group, gather_bytes

SAMPLE_ROWS = 200_000  # of all shards, by default: as many as LightGBM takes to find its bins
_PROPOSALS = 4


class BoostingObjective(Objective):
    """``x`` holds the trees so far. ``size`` counts the bins of all features, once it is prepared.

    The methods that add trees return the new ``x`` and an estimate of the mean loss. Preparing again costs nothing.
    """

    @abstractmethod
    def prepare_shared(self, group: Group) -> None: ...

    @abstractmethod
    def grow_shared(self, x: Vector, step: int, lr: float, group: Group) -> tuple[Vector, float]:
        """Grow the next trees on all workers' rows."""

    @abstractmethod
    def prepare_proposals(self, x: Vector, group: Group) -> bool:
        """Give each worker a sample of all shards. Returns whether that is all the rows."""

    @abstractmethod
    def propose(self, x: Vector, step: int, lr: float) -> bytes:
        """The next trees, as grown on this worker's sample."""

    @abstractmethod
    def leaf_sums(self, x: Vector, proposals: Sequence[bytes]) -> Vector:
        """This shard's sums for each leaf of the proposed trees."""

    @abstractmethod
    def add_best(
        self, x: Vector, proposals: Sequence[bytes], sums: Vector, lr: float, group: Group
    ) -> tuple[Vector, float]:
        """Add the trees that gain most on all rows, with their leaves set from all shards' ``leaf_sums``."""


@dataclass(frozen=True, kw_only=True)
class Boosting(Synchronous):
    needs: ClassVar[str] = "trees"
    unit: ClassVar[str] = "trees"
    lost_by_resizing: ClassVar[str] = ""

    lr: float = option(0.1, POSITIVE, "the learning rate")
    trees: int = 100  # an option of the model

    def finished(self, state: State) -> bool:
        return state.epoch >= self.trees

    def describe_work(self, epochs: int) -> str:
        return f"It grew its {counted(epochs, self.unit)}."

    def describe_shortfall(self, epochs: int, rounds: int) -> str:
        return f"It grew only {epochs} of its trees."

    def init(self, model: Vector, epoch: int, objective: Objective, group: Group) -> State:
        assert isinstance(objective, BoostingObjective)
        if group.workers == 1:  # so that a planner does not time it as a round
            objective.prepare_shared(group)
        return State(model, step=epoch, epoch=epoch)

    def round(self, state: State, objective: Objective, group: Group) -> State:
        assert isinstance(objective, BoostingObjective)
        model, loss = self.add_trees(state, objective, group)
        return State(model, loss, state.step + 1, state.epoch + 1)

    def add_trees(self, state: State, objective: BoostingObjective, group: Group) -> tuple[Vector, float]:
        objective.prepare_shared(group)
        return objective.grow_shared(state.model, state.step, self.lr, group)


@dataclass(frozen=True, kw_only=True)
class DataParallel(Boosting):
    """LightGBM's own. For each leaf, the workers sum their histograms, and then agree on the best split.

    Up to rounding and the bins, the trees are those that one machine would grow on all rows.
    """

    def demand(self, job: JobSize) -> Demand:
        # Every other collective carries two values for each bin.
        collectives = 2 * job.leaves if job.workers > 1 else 1
        return Demand(self.trees, self.trees, job.parameters, pass_cost=1.5, setup_rounds=3, collectives=collectives)


@dataclass(frozen=True, kw_only=True)
class LeafRefit(Boosting):
    """Two rounds a tree. Up to four workers each grow a tree on a sample of all shards, and send its shape.

    One all-reduce then sums each leaf's gradients over all rows. Those sums pick the best shape and set its leaves.
    The workers take turns, and each has another sample.
    """

    def demand(self, job: JobSize) -> Demand:
        # A worker grows a tree on its sample, and then finds its rows' leaves in all the proposed trees.
        passes = 1.5 * min(SAMPLE_ROWS / job.shard_rows, job.workers) + 0.6 + 0.3 * min(job.workers, _PROPOSALS)
        passes, values = self.trees * (passes if job.workers > 1 else 1), 3 * _PROPOSALS * job.leaves
        return Demand(passes, self.trees, values, pass_cost=1.5, setup_rounds=3, collectives=2)

    def add_trees(self, state: State, objective: BoostingObjective, group: Group) -> tuple[Vector, float]:
        if group.workers == 1:
            return super().add_trees(state, objective, group)
        has_all_rows = objective.prepare_proposals(state.model, group)
        count = 1 if has_all_rows else _PROPOSALS
        first_proposer = 0 if has_all_rows else state.step * count
        is_own_turn = (group.rank - first_proposer) % group.workers < count
        proposals = gather_bytes(group, objective.propose(state.model, state.step, self.lr) if is_own_turn else b"")
        sums = group.all_reduce(objective.leaf_sums(state.model, proposals))
        return objective.add_best(state.model, proposals, sums, self.lr, group)
