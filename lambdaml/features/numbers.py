"""Transforms for skewed numbers: the logarithm, and bins with equally many rows."""

from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.source import Columns
from lambdaml.features.batch import Batch
from lambdaml.features.transform import Entries, Summary, Transform

BINS = 16
_MOST_CELLS = 4096
_SIGN = np.uint64(1 << 63)


class Log(Transform, kw_only=True):
    """``sign(x) * log(1 + |x|)``, which every number has."""

    kind: ClassVar = "log"
    fills_gaps: ClassVar = True

    def apply(self, batch: Batch) -> Entries:
        values = batch.numbers(place := self.places[0])
        values = np.copysign(np.log1p(np.abs(values)), values)
        if batch.schema.means:
            batch.remarks.filled += int(np.count_nonzero(gaps := np.isnan(values)))
            values[gaps] = batch.schema.means[place]
        return Entries(np.ones(batch.rows, np.intp), np.zeros(batch.rows, np.intp), values)

    def names(self, columns: Columns) -> list[str]:
        return [f"log({columns.name(self.places[0])})"]


class Bins(Transform, kw_only=True):
    """A feature of 0 or 1 for each range. A gap is 0 in all."""

    kind: ClassVar = "bins"
    is_one_hot: ClassVar = True

    edges: list[float]  # where each bin but the first begins

    @property
    def width(self) -> int:
        return len(self.edges) + 1

    def find(self, values: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.where(np.isnan(values), -1, np.searchsorted(self.edges, values, "right"))

    def apply(self, batch: Batch) -> Entries:
        return Entries.one_hot(self.find(batch.numbers(self.places[0])))

    def partition(self) -> object:
        return self.edges

    def find_in(self, earlier: Self) -> NDArray[Any]:
        """Edges move with the data, so a bin matches the earlier one that holds its middle."""
        if not self.edges:
            return np.zeros(1, np.intp)
        middles = [(low + high) / 2 for low, high in pairwise(self.edges)]
        return earlier.find(np.array([np.nextafter(self.edges[0], -np.inf), *middles, self.edges[-1]]))

    def names(self, columns: Columns) -> list[str]:
        name, edges = columns.name(self.places[0]), [*map(spell_number, self.edges)]
        if not edges:
            return [f"{name} is given"]
        return [
            f"{name}<{edges[0]}",
            *(f"{low}<={name}<{high}" for low, high in pairwise(edges)),
            f"{name}>={edges[-1]}",
        ]


def spell_number(value: float) -> str:
    """With the fewest digits that tell it from its neighbours, in float32 if that holds it."""
    return str(np.float32(value) if float(np.float32(value)) == value else value).removesuffix(".0")


class Quantiles(Summary[Bins]):
    """A histogram whose cells are the leading bits of the numbers, with as many bits as leave 4,096 cells in use.

    Which bits those are follows from the set of numbers alone, so unlike a t-digest it is the same in any order.
    """

    result_type = Bins

    def __init__(self, place: int) -> None:
        self._place, self._dropped_bits = place, 0
        self._least, self._counts = np.zeros(0), np.zeros(0, np.int64)  # of each cell, in ascending order

    def add(self, batch: Batch) -> None:
        values = batch.numbers(self._place)
        self._include(*np.unique(values[~np.isnan(values)] + 0.0, return_counts=True))  # the sum turns -0 into 0

    def pack(self) -> Any:
        return self._dropped_bits, self._least.tobytes(), self._counts.tobytes()

    def absorb(self, packed: Any) -> None:
        self._dropped_bits = max(self._dropped_bits, packed[0])
        self._include(np.frombuffer(packed[1]), np.frombuffer(packed[2], np.int64))

    def _include(self, values: NDArray[np.float64], counts: NDArray[Any]) -> None:
        if not values.size:
            return
        values, counts = np.concatenate((self._least, values)), np.concatenate((self._counts, counts))
        order = np.argsort(values, kind="stable")
        bits = values[order].view(np.uint64)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)  # in the same order as the numbers
        differences = keys[1:] ^ keys[:-1]
        while np.count_nonzero(differences >> np.uint64(self._dropped_bits)) >= _MOST_CELLS:
            self._dropped_bits += 1
        starts = np.append(0, np.flatnonzero(differences >> np.uint64(self._dropped_bits)) + 1)
        self._least, self._counts = values[order[starts]], np.add.reduceat(counts[order], starts)

    def result(self) -> Bins:
        if len(self._least) <= BINS:
            return Bins(places=[self._place], edges=self._least[1:].tolist())
        share_below = np.cumsum(self._counts)[:-1] / self._counts.sum()  # of each cell but the first
        nearest = np.abs(share_below - np.arange(1, BINS)[:, None] / BINS).argmin(axis=1)
        return Bins(places=[self._place], edges=self._least[1:][np.unique(nearest)].tolist())
