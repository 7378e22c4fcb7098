"""The collectives."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import numpy as np

from lambdaml.errors import InputError, SyncError
from lambdaml.sync import arrays, patterns
from lambdaml.sync.choice import choose
from lambdaml.sync.mailbox import Mailbox, Payload
from lambdaml.sync.patterns import OPERATIONS, Array

_FRAME = struct.Struct("<QQ")  # the size of a rank's whole value, and of the part in this round


class Group:
    """The ranks of one run, as one of them sees it. ``lambdaml.connect`` makes one.

    Every rank must make the same calls in the same order, from one thread. Each call returns new
    arrays, with the same bits on every rank, pattern and channel. Torch tensors come back as tensors.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        pattern: str = "auto",
        leave: Callable[[BaseException | None], None] = lambda error: None,
    ) -> None:
        self._mailbox = mailbox
        self._pattern = pattern
        self._leave = leave
        self._failure: BaseException | None = None
        self._closed = False

    @property
    def rank(self) -> int:
        return self._mailbox.rank

    @property
    def workers(self) -> int:
        return self._mailbox.workers

    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """The ``sum``, ``mean``, ``min`` or ``max`` of every rank's ``x``, element by element."""
        array = arrays.to_numpy(x)
        flat = self._widen(array, op).reshape(-1)
        merge = patterns.reducer(OPERATIONS[op], flat.dtype)
        out = np.empty_like(flat)
        step = max(1, self._wave_bytes() // flat.itemsize)
        for start in range(0, max(flat.size, 1), step):
            part, target = flat[start : start + step], out[start : start + step]
            pattern = self._choose(part.nbytes)
            with self._round(f"all_reduce({op}, {array.dtype}, {array.shape})"):
                if self.workers == 1:
                    target[:] = part
                elif self._pattern == "auto" and self._mailbox.store.profile.sums:
                    total: Payload = self._mailbox.reduce_on_server(patterns.as_bytes(part), op, flat.dtype.str)
                    target[:] = np.frombuffer(total, flat.dtype)
                elif pattern == "segmented":
                    patterns.segmented(self._mailbox, part, merge, target)
                else:
                    total = patterns.combine(self._mailbox, pattern, patterns.as_bytes(part), merge)
                    target[:] = np.frombuffer(total, flat.dtype)
        return arrays.restorer(x)(self._narrow(out.reshape(array.shape), array, op))

    def reduce_scatter(self, x: Any, op: str = "sum") -> Any:
        """This rank's share of ``all_reduce(x, op)``, cut along the first axis as by ``numpy.array_split``."""
        array = arrays.to_numpy(x)
        if array.ndim == 0:
            raise InputError("reduce_scatter cuts along the first axis, and a scalar has none. Use all_reduce.")
        if self.workers == 1 or self._choose(array.nbytes) != "segmented":
            return arrays.restorer(x)(np.array_split(self.all_reduce(array, op), self.workers)[self.rank].copy())
        wide = self._widen(array, op)
        merge = patterns.reducer(OPERATIONS[op], wide.dtype)
        shares = np.array_split(wide, self.workers)
        waves = max(1, -(-wide.nbytes // self._wave_bytes()))
        totals = []
        for parts in zip(*(np.array_split(share.reshape(-1), waves) for share in shares), strict=True):
            with self._round(f"reduce_scatter({op}, {array.dtype}, {array.shape})"):
                totals.append(np.frombuffer(patterns.scatter(self._mailbox, parts, merge), wide.dtype))
        own = np.concatenate(totals).reshape(shares[self.rank].shape)
        return arrays.restorer(x)(self._narrow(own, array, op))

    def all_gather(self, x: Any) -> list[Any]:
        """Every rank's ``x``, in rank order. Their shapes may differ."""
        restore = arrays.restorer(x)
        return [restore(arrays.decode(data)) for data in self._gather(arrays.encode(arrays.to_numpy(x)))]

    def broadcast(self, x: Any, root: int = 0) -> Any:
        """The ``x`` of rank ``root``. The other ranks may pass None."""
        if not 0 <= root < self.workers:
            raise InputError(f"root must be a rank from 0 to {self.workers - 1}, not {root}.")
        own = arrays.encode(arrays.to_numpy(x)) if self.rank == root else b""
        return arrays.restorer(x)(arrays.decode(self._gather(own, f"broadcast(root={root})")[root]))

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._gather(b"", "barrier()")

    def close(self) -> None:
        """Remove the run's messages. Rank 0 waits for the other ranks to close."""
        if not self._closed:
            self._closed = True
            self._leave(self._failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._failure = self._failure or error
        self.close()

    def _gather(self, own: bytes, description: str = "all_gather()") -> list[bytes]:
        pattern = self._choose(0)
        if pattern == "segmented":
            pattern = "one-hop"  # each rank's value is a segment already
        step = max(1, self._wave_bytes() // (1 if pattern == "one-hop" else 3))  # a tree stores it thrice
        pieces: list[list[memoryview]] = [[] for _ in range(self.workers)]
        start, longest = 0, 1
        while start < longest:
            part = own[start : start + step]
            framed = _FRAME.pack(len(own), len(part)) + part
            with self._round(description):
                joined = framed if self.workers == 1 else patterns.combine(self._mailbox, pattern, framed, b"".join)
            rest = memoryview(joined)
            for received in pieces:
                whole, size = _FRAME.unpack_from(rest)
                received.append(rest[_FRAME.size : _FRAME.size + size])
                rest, longest = rest[_FRAME.size + size :], max(longest, whole)
            start += step
        return [b"".join(received) for received in pieces]

    @contextmanager
    def _round(self, description: str) -> Iterator[None]:
        if self._closed or self._failure:
            raise SyncError("This group is closed, or one of its collectives has failed. Connect again.")
        try:
            self._mailbox.begin(description)
            yield
            self._mailbox.finish()
        except BaseException as error:
            self._failure = error
            raise

    def _choose(self, size: int) -> str:
        return choose(self._pattern, size, self.workers, self._mailbox.store.profile)

    def _wave_bytes(self) -> int:
        """How much a rank may send in one round. A small cache takes a large vector in several."""
        return max(1, self._mailbox.store.profile.wave_bytes // self.workers)

    @staticmethod
    def _widen(array: Array, op: str) -> Array:
        if op not in OPERATIONS:
            raise InputError(f"Unknown op {op!r}. Choose from {', '.join(OPERATIONS)}.")
        if op == "sum" and array.dtype == bool:
            raise InputError("A sum of booleans does not fit a boolean. Use op='max', or convert to integers.")
        if op == "mean" and array.dtype.kind in "biu":
            return array.astype(np.float64)
        return array.astype(np.float32) if array.dtype == np.float16 else array

    def _narrow(self, total: Array, original: Array, op: str) -> Array:
        if op == "mean":
            total /= self.workers
        return total.astype(np.float16) if original.dtype == np.float16 else total


def gather_bytes(group: Group, own: bytes) -> list[bytes]:
    """Every rank's bytes, in rank order."""
    return group._gather(own)
