"""Parsed rows, before the workers have agreed on a schema."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.numbers import Positions, Text

Floats: TypeAlias = NDArray[np.float32]


class RowFault(Exception):
    """A row that cannot be read. ``line`` counts from 0 within the text or rows that the parser was given."""

    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


@dataclass
class Labels:
    """Numbers, or for classes the position of each row's label among ``spellings``."""

    values: NDArray[Any]
    spellings: list[str] = field(default_factory=list)

    @classmethod
    def of_words(cls, words: Iterable[str]) -> Self:
        codes: dict[str, int] = {}
        return cls(np.array([codes.setdefault(word, len(codes)) for word in words], np.int32), list(codes))

    @classmethod
    def of_tokens(cls, text: Text, starts: Positions, ends: Positions) -> Self:
        """Spellings come in order of first appearance."""
        lengths = ends - starts
        if lengths.max(initial=0) > 8:
            return cls.of_words(text.token(*span).strip() for span in zip(starts.tolist(), ends.tolist(), strict=True))
        words = text.words(ends, lengths, np.uint64(0))
        _, firsts, codes = np.unique(words, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        spellings = [text.token(starts[at], ends[at]).strip() for at in firsts[order]]
        return cls(np.argsort(order).astype(np.int32)[codes], spellings)


@dataclass
class Block:
    """Rows of features, indexed as in the file.

    Dense: ``values`` is a matrix whose first column has index ``low``. Sparse: it is flat, beside ``indices``
    and each row's ``counts``.
    """

    values: Floats
    labels: Labels | None
    low: int = 0
    high: int = -1  # below ``low`` when there is no feature at all
    indices: NDArray[np.int32] | None = None
    counts: NDArray[np.int32] | None = None
    words: dict[int, list[str]] = field(default_factory=dict)  # of a table's text columns, which hold places in these
    unlabelled: int = 0  # rows that were dropped: without a label or, where none is read, with only empty cells

    @classmethod
    def dense(cls, matrix: NDArray[Any], labels: Labels | None, low: int = 0) -> Self:
        kept: Any = np.uint8 if matrix.dtype == np.uint8 else np.float32
        return cls(np.ascontiguousarray(matrix, kept), labels, low, low + matrix.shape[1] - 1)

    @classmethod
    def sparse(cls, values: NDArray[Any], indices: NDArray[Any], counts: NDArray[Any], labels: Labels | None) -> Self:
        """Rows without repeated indices. They are kept dense if that takes no more room."""
        low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
        block = cls(values.astype(np.float32), labels, low, high, indices.astype(np.int32), counts.astype(np.int32))
        if 0 < counts.size * (high - low + 1) <= 2 * values.size:
            return cls.dense(block.to_dense(low, high - low + 1), labels, low)
        return block

    @property
    def rows(self) -> int:
        return len(self.values if self.counts is None else self.counts)

    def count_nonzeros(self) -> int:
        return int(np.count_nonzero(self.values != 0))

    def to_dense(self, base: int, width: int) -> Floats:
        """Indices ``base`` to ``base + width - 1`` as a matrix."""
        if self.counts is None and (self.low, self.high) == (base, base + width - 1):
            return self.values
        matrix = np.zeros((self.rows, width), np.float32)
        values, indices, counts = self.to_sparse(base, width)
        matrix.reshape(-1)[np.repeat(np.arange(self.rows) * width, counts) + indices] = values
        return matrix

    def to_sparse(self, base: int, width: int) -> tuple[Floats, NDArray[Any], NDArray[Any]]:
        """The non-zero values within those indices, their columns, and how many each row has."""
        if self.indices is None or self.counts is None:
            matrix = self.values[:, : max(0, base + width - self.low)]
            rows, columns = np.nonzero(matrix)
            return matrix[rows, columns], columns + (self.low - base), np.bincount(rows, minlength=self.rows)
        if self.high < base + width and self.values.all():
            return self.values, self.indices - base, self.counts
        kept = (self.indices < base + width) & (self.values != 0)
        owners = np.repeat(np.arange(self.rows), self.counts)[kept]
        return self.values[kept], self.indices[kept] - base, np.bincount(owners, minlength=self.rows)
