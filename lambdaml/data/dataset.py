"""Rows under the agreed schema: float32 or uint8 features, dense or CSR, beside their targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.block import Block

Matrix: TypeAlias = Any  # an ndarray or a scipy.sparse.csr_array; SciPy is imported only for sparse data


def csr(values: NDArray[Any], indices: NDArray[Any], indptr: NDArray[Any], width: int) -> Matrix:
    from scipy.sparse import csr_array

    return csr_array((values, indices, indptr), shape=(len(indptr) - 1, width))


def to_matrix(block: Block, base: int, width: int) -> Matrix:
    """A block's rows, as dense or sparse as they came."""
    if block.rows * width <= max(1 << 20, 4 * block.values.size):
        return block.to_dense(base, width)
    values, indices, counts = block.to_sparse(base, width)
    return csr(values, indices, np.concatenate(([0], np.cumsum(counts))), width)


@dataclass(frozen=True)
class Dataset:
    features: Matrix
    targets: NDArray[Any]

    @property
    def rows(self) -> int:
        return len(self.targets)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.features, np.ndarray)

    def take(self, rows: NDArray[np.intp]) -> tuple[Matrix, NDArray[Any]]:
        """These rows, in float64."""
        features = self.features[rows] if self.is_sparse else self.features.take(rows, axis=0)
        return features.astype(np.float64), self.targets.take(rows)

    def sample(self, most: int) -> "Dataset":
        rows = np.linspace(0, self.rows, min(most, self.rows), endpoint=False).astype(np.intp)
        return Dataset(self.features[rows], self.targets[rows])

    def chunks(self, outputs: int = 1, *, densify: bool = False) -> Iterator[tuple[Matrix, NDArray[Any]]]:
        """All rows in float64, few enough at a time to stay in cache. The caller may overwrite the features."""
        matrix, width = self.features, self.features.shape[1]
        if self.is_sparse and not densify:
            # Each chunk also costs a pass over the weights, so it must not be small beside them.
            step = max(1 << 19, 2 * width) * self.rows // (matrix.nnz + outputs * self.rows + 1)
        else:
            step = max(256 if width < 4096 else 16, (1 << 16) // (width + outputs))
        for start in range(0, self.rows, step := max(step, 1)):
            stop = min(start + step, self.rows)
            if self.is_sparse:
                indptr = matrix.indptr[start : stop + 1]
                span = slice(indptr[0], indptr[-1])
                chunk = csr(matrix.data[span].astype(np.float64), matrix.indices[span], indptr - indptr[0], width)
                yield chunk.toarray() if densify else chunk, self.targets[start:stop]
            else:
                yield matrix[start:stop].astype(np.float64), self.targets[start:stop]


class DatasetBuilder:
    """Copies blocks into arrays of the final size, so that each block can be freed as soon as it is in."""

    def __init__(
        self, rows: int, nonzeros: int | None, base: int, width: int, value_type: Any, target_type: Any
    ) -> None:
        """``nonzeros`` is None for a dense result, else an upper bound: pages never written take no memory."""
        self._base, self._width = base, width
        self._is_sparse = nonzeros is not None
        self._values: NDArray[Any] = np.empty((rows, width) if nonzeros is None else nonzeros, value_type)
        self._indices = np.empty(nonzeros or 0, np.int32)
        self._indptr = np.zeros(rows + 1 if self._is_sparse else 0, np.int32 if (nonzeros or 0) < 2**31 else np.int64)
        self._targets = np.empty(rows, target_type)
        self._filled = 0

    def add(self, block: Block, targets: NDArray[Any], chosen: NDArray[np.bool_] | None = None) -> None:
        which: Any = slice(None) if chosen is None else chosen
        targets = targets[which]
        start, stop = self._filled, self._filled + len(targets)
        self._targets[start:stop] = targets
        self._filled = stop
        if not self._is_sparse:
            self._values[start:stop] = block.to_dense(self._base, self._width)[which]
            return
        values, indices, counts = block.to_sparse(self._base, self._width)
        entries: Any = which if chosen is None else np.repeat(chosen, counts)
        self._indptr[start + 1 : stop + 1] = self._indptr[start] + np.cumsum(counts[which])
        span = slice(self._indptr[start], self._indptr[stop])
        self._values[span], self._indices[span] = values[entries], indices[entries]

    def build(self) -> Dataset:
        if not self._is_sparse:
            return Dataset(self._values, self._targets)
        end = self._indptr[-1]
        return Dataset(csr(self._values[:end], self._indices[:end], self._indptr, self._width), self._targets)
