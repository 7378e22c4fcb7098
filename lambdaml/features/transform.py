"""What a transform is, how it is stored, and how the workers fit it together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from numpy.typing import NDArray

from lambdaml.data.source import Columns, Fitted
from lambdaml.errors import InputError
from lambdaml.features.batch import Batch
from lambdaml.options import load_class
from lambdaml.sync.group import Group, merge_bytes

Key = TypeVar("Key")
Result = TypeVar("Result")
Batches: TypeAlias = Callable[[], Iterable[Batch]]  # this worker's rows, in the data's order

NO_MATCH = -1
TRANSFORMS = {
    "log": "lambdaml.features.numbers:Log",
    "bins": "lambdaml.features.numbers:Bins",
    "date": "lambdaml.features.dates:Date",
    "date-parts": "lambdaml.features.dates:DateParts",
    "rare": "lambdaml.features.categories:Rare",
    "hash": "lambdaml.features.hashed:HashedValues",
    "cross": "lambdaml.features.hashed:Cross",
    "text": "lambdaml.features.text:Text",
}


class Entries(NamedTuple):
    """The features that are not zero, row after row and in ascending order."""

    counts: NDArray[Any]  # of each row
    features: NDArray[Any]
    values: NDArray[Any] | None = None  # None if all are 1

    @classmethod
    def one_hot(cls, features: NDArray[Any]) -> Self:
        """From a feature for each row, which is negative where the row has none."""
        is_set = features >= 0
        return cls(is_set, features[is_set])


class Transform(msgspec.Struct, kw_only=True, dict=True):
    """Makes features of one or two columns. Its fields are all that it has learned, and go into the model file."""

    kind: ClassVar[str]
    replaces_column: ClassVar[bool] = True  # else it only adds features
    is_one_hot: ClassVar[bool] = False  # whether a row sets at most one of its features, to 1
    fills_gaps: ClassVar[bool] = False  # whether a missing number gets the training mean of its feature
    pools_categories: ClassVar[bool] = False  # whether its one feature stands for all rare and unseen categories

    places: list[int]  # among the table's input columns

    @property
    def width(self) -> int:
        """The number of its features."""
        return 1

    @property
    def most_features(self) -> int:
        """How many it could have after more rows."""
        return self.width

    @property
    def entries_per_row(self) -> float:
        """About how many of them are not zero."""
        return 1

    def apply(self, batch: Batch) -> Entries:
        """Its features count from 0."""
        raise NotImplementedError

    def names(self, columns: Columns) -> list[str]:
        raise NotImplementedError

    def describe(self) -> str:
        """For the table of what each column became."""
        return self.kind

    def find_in(self, earlier: Self) -> NDArray[Any] | None:
        """The place of each feature among an earlier fit's, or NO_MATCH. None means that their names tell."""
        return None

    def partition(self) -> object:
        """What divides the values among its features. Where two fits have the same, matching features mean the same."""
        return None

    def change_of_units(self, earlier: Self) -> tuple[float, float]:
        """The factor and the shift that turn the first feature into the earlier fit's."""
        return 1.0, 0.0

    def store(self) -> Fitted:
        state = msgspec.json.decode(msgspec.json.encode(self))  # as a model file gives it back
        return Fitted(self.kind, state.pop("places"), self.width, state)


def restore(fitted: Fitted) -> Transform:
    if fitted.kind not in TRANSFORMS:
        raise InputError(f"The model has features of the unknown kind {fitted.kind!r}. Upgrade LambdaML.")
    kind: type[Transform] = load_class(TRANSFORMS[fitted.kind])
    return msgspec.convert({"places": fitted.places, **fitted.state}, kind)


class Summary(ABC, Generic[Result]):
    """What must be known of all rows to fit a transform. The result must not depend on how the rows were split."""

    result_type: Any

    @abstractmethod
    def add(self, batch: Batch) -> None: ...

    @abstractmethod
    def pack(self) -> Any:
        """Its state, in types that MessagePack has."""

    @abstractmethod
    def absorb(self, packed: Any) -> None:
        """Add another worker's state."""

    @abstractmethod
    def result(self) -> Result: ...


def summarise(batches: Batches, group: Group, summaries: Mapping[Key, Summary[Result]]) -> dict[Key, Result]:
    """The results over all workers' rows, in one pass. The states go up a tree, and only the results to everyone."""
    if not summaries:
        return {}
    for batch in batches():
        for summary in summaries.values():
            summary.add(batch)

    def pack() -> bytes:
        return msgspec.msgpack.encode([summary.pack() for summary in summaries.values()])

    def absorb(data: bytes) -> None:
        for summary, packed in zip(summaries.values(), msgspec.msgpack.decode(data), strict=True):
            summary.absorb(packed)

    def finish() -> bytes:
        return msgspec.msgpack.encode([summary.result() for summary in summaries.values()])

    results = msgspec.msgpack.decode(merge_bytes(group, pack, absorb, finish), type=list[msgspec.Raw])
    return {
        key: msgspec.msgpack.decode(result, type=summary.result_type)
        for (key, summary), result in zip(summaries.items(), results, strict=True)
    }
