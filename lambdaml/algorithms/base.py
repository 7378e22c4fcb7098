"""What an algorithm is: a frozen configuration, and functions that turn one state into the next."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lambdaml.algorithms.objective import Objective, Vector
from lambdaml.errors import counted
from lambdaml.options import WEIGHT, option
from lambdaml.sync.group import Group


@dataclass(frozen=True, slots=True)
class State:
    """All that an algorithm remembers, and so all that a checkpoint needs. Its arrays are never written to."""

    model: Vector  # the best global model so far, the same on every rank
    loss: float | None = None  # its objective, or an estimate
    step: int = 0
    epoch: int = 0  # passes over the data that ``model`` reflects
    converged: bool = False  # the same on every rank
    memory: dict[str, NDArray[Any]] = field(default_factory=dict)

    def remember(self, **values: NDArray[Any] | float) -> "State":
        """A new state whose memory also holds these values."""
        memory = self.memory.copy()
        for name, value in values.items():
            memory[name] = np.asarray(value)
        return State(self.model, self.loss, self.step, self.epoch, self.converged, memory)

    def number(self, name: str) -> float:
        return float(self.memory[name])

    def count(self, name: str) -> int:
        """A counter, which starts at zero."""
        return int(self.memory.get(name, 0))


class Conclusion(NamedTuple):
    model: Vector
    replica_distance: float | None = None  # the replicas' root mean square distance from the model, over its norm


class JobSize(NamedTuple):
    """What the planner tells an algorithm about a job."""

    workers: int
    shard_rows: float
    features: int
    parameters: int
    is_convex: bool
    sample_rounds: int | None  # the rounds that one worker took on a sample of the data, if it converged
    leaves: int = 0  # of all the trees that a round adds


class Demand(NamedTuple):
    """What an algorithm tells the planner that it would need."""

    passes: float  # over the data
    rounds: int
    values: int  # in a worker's message in each round
    steps: int = 0  # of SGD, on each worker
    pass_cost: float = 1.0  # a guess of a pass's time, in gradient passes, for when nothing has been timed
    setup_rounds: int = 0
    collectives: int = 1  # in each round
    is_compressed: bool = False
    neighbours: Sequence[int] | None = None  # from how many each worker hears, if not from all
    hides_waiting: bool = False  # whether it computes while its messages travel


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Fields made by ``option`` are its options. It never sees a store, a key or a clock."""

    needs: ClassVar[str] = "gradient"  # of the model kind: see ``ModelKind.offers``
    unit: ClassVar[str] = "epochs"  # what ``state.epoch`` counts, and the option that limits it
    # What is reset when a job resumes with another number of workers. It is the subject of a note, or "" for none.
    lost_by_resizing: ClassVar[str] = "Momentum, curvature history, duals and the place within the epoch"
    is_asynchronous: ClassVar[bool] = False
    takes_l1: ClassVar[bool] = False
    replicated: ClassVar[bool] = True  # every rank has the same state, so that a checkpoint needs only rank 0's
    exact_loss: ClassVar[bool] = False  # ``state.loss`` is the objective at ``state.model``
    tests_convergence: ClassVar[bool] = False  # it ends by setting ``state.converged``
    most_rounds: ClassVar[int | None] = None  # the default of --max-rounds
    typical_rounds: ClassVar[int] = 50
    most_parameters: ClassVar[int | None] = None

    def init(self, model: Vector, epoch: int, objective: Objective, group: Group) -> State:
        """The state that starts from this model, with this many epochs done."""
        return State(model, epoch=epoch)

    def finished(self, state: State) -> bool:
        """Whether the work that was asked for is done, or more rounds would not help."""
        return False

    def describe_work(self, epochs: int) -> str:
        """The closing sentence of a job that has run all its epochs."""
        return f"It ran its {counted(epochs, self.unit)}."

    def describe_shortfall(self, epochs: int, rounds: int) -> str:
        """What is missing from a job that --max-rounds has ended."""
        return f"It had not converged after {counted(rounds, 'rounds')}."

    def planned_steps(self, objective: Objective) -> int | None:
        """The ``state.step`` at which it will finish, if that is fixed beforehand."""
        return None

    def check(self, workers: int) -> None:
        """Raise InputError for options that would diverge or mean nothing. It is called before any worker starts."""

    def implied_workers(self) -> int | None:
        """The number of workers, if an option has an entry for each."""
        return None

    def defaults_for(self, largest_shard: int, given: Collection[str]) -> dict[str, int]:
        """Options whose default depends on the data, of those that the user has not given."""
        return {}

    def demand(self, job: JobSize) -> Demand:
        """By default, each round is one pass over the data and all-reduces one value for each parameter."""
        rounds = job.sample_rounds or self.typical_rounds
        return Demand(passes=rounds, rounds=rounds, values=job.parameters + 2)

    def can_resume(self, state: State) -> bool:
        """False for a state that an earlier release saved in another form. Training goes on from its model alone."""
        return True

    def lower_bound(self, state: State) -> float | None:
        """A proved lower bound on the optimal objective, if the algorithm gives one."""
        return None

    def hessian(self, state: State) -> Vector | None:
        """The Hessian of the mean loss at ``state.model``, without the penalty, if the state holds it."""
        return None

    def allowed_gap(self, value: float, objective: Objective) -> float:
        """How far above ``lower_bound`` a model with this objective may be, and count as converged."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class Synchronous(Algorithm, ABC):
    @abstractmethod
    def round(self, state: State, objective: Objective, group: Group) -> State:
        """A bounded amount of work. All ranks make the same collective calls in it, perhaps none."""

    def evaluate(self, x: Vector, objective: Any) -> Vector | None:
        """A round's work on the rows, where the rest of the round takes time too. The planner times them apart."""
        return None

    def conclude(self, state: State, objective: Objective, group: Group) -> Conclusion:
        """The model to save, if training ends here. Training can still go on from the state."""
        return Conclusion(state.model)


def tolerance(default: float) -> Any:
    return option(default, WEIGHT, "the relative tolerance for convergence", resumable=True)
