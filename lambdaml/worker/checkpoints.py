"""Saving and restoring the state of a gang."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.errors import InputError
from lambdaml.formats import CHECKPOINT_FORMAT, NewerFormat, decode_versioned
from lambdaml.jobs.record import MANIFEST, Record, checkpoint_order
from lambdaml.models import tensor_file
from lambdaml.models.objective import Vector
from lambdaml.sync.group import Group, gather_bytes


class Progress(msgspec.Struct, kw_only=True):
    """What the loop remembers, beside the algorithm's state. It is the same on every rank."""

    algorithm: str
    algorithm_rounds: int = 0
    rounds: int = 0  # collectives of earlier generations
    best_loss: float | None = None  # on the validation rows
    stale_epochs: int = 0
    notes: list[str] = []
    # Why the last epoch ended training. It stands until the job is resumed with another target or patience.
    ending: str | None = None
    ending_rule: tuple[float | None, int | None] = (None, None)


class Snapshot(NamedTuple):
    progress: Progress
    state: State
    best_model: Vector | None


class _Manifest(msgspec.Struct, kw_only=True):
    format: int = CHECKPOINT_FORMAT
    workers: int
    digests: list[str]  # of each rank's file; only rank 0's where all have the same state
    progress: Progress
    digest: str = ""  # of all the above


class _Scalars(msgspec.Struct):
    loss: float | None
    step: int
    epoch: int
    converged: bool


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _seal(manifest: bytes) -> str:
    """Over the JSON as it was written, so that fields added in a later release do not change it."""
    return _digest(msgspec.json.encode(msgspec.json.decode(manifest) | {"digest": ""}, order="sorted"))


def _pack(state: State, best_model: Vector | None) -> bytes:
    arrays = {"model": state.model} | {f"memory.{name}": array for name, array in state.memory.items()}
    if best_model is not None:
        arrays["best_model"] = best_model
    scalars = _Scalars(state.loss, state.step, state.epoch, bool(state.converged))
    return tensor_file.pack(arrays, msgspec.json.encode(scalars))


def _unpack(data: bytes) -> tuple[State, Vector | None]:
    arrays, text = tensor_file.unpack(data)
    scalars = msgspec.json.decode(text, type=_Scalars)
    memory = {name.removeprefix("memory."): array for name, array in arrays.items() if name.startswith("memory.")}
    return State(arrays["model"], memory=memory, **msgspec.structs.asdict(scalars)), arrays.get("best_model")


class Checkpoints:
    """Each rank writes its state; then rank 0 commits them with a manifest. The last two good ones are kept."""

    def __init__(self, record: Record, generation: int, group: Group, log: Callable[[str], None]) -> None:
        self._record, self._generation, self._group, self._log = record, generation, group, log
        self._folder = f"{record.folder}checkpoints/"
        self._count = 0
        self._last: str | None = None

    def save(self, snapshot: Snapshot, *, replicated: bool) -> None:
        store, group = self._record.store, self._group
        self._count += 1
        name, digest = f"{self._generation}-{self._count}", ""
        if group.rank == 0 or not replicated:
            data = _pack(snapshot.state, snapshot.best_model)
            store.put(f"{self._folder}{name}/{group.rank}.safetensors", data)
            digest = _digest(data)
        digests = [found.decode() for found in gather_bytes(group, digest.encode()) if found]
        if group.rank == 0:
            manifest = _Manifest(workers=group.workers, digests=digests, progress=snapshot.progress)
            manifest.digest = _seal(msgspec.json.encode(manifest))
            store.put(f"{self._folder}{name}/{MANIFEST}", msgspec.json.encode(manifest))
            self._prune(name)
            self._log(f"Checkpoint {name}, at step {snapshot.state.step}.")
        self._last = name

    def restore(self) -> tuple[Snapshot, int] | None:
        """The newest checkpoint that every rank can read, and the number of workers that wrote it."""
        group = self._group
        own = [name for name in self._record.checkpoints() if self._is_earlier(name)] if group.rank == 0 else []
        for name in gather_bytes(group, " ".join(own).encode())[0].decode().split():
            found = self._read(name)
            if group.all_reduce(np.array(found is not None), "min"):
                self._last = name
                self._log(f"Going on from checkpoint {name}.")
                return found
            self._log(f"Checkpoint {name} is damaged, and is passed over.")
        return None

    def _is_earlier(self, name: str) -> bool:
        return checkpoint_order(name)[0] < self._generation

    def _read(self, name: str) -> tuple[Snapshot, int] | None:
        store, key = self._record.store, f"{self._folder}{name}/{MANIFEST}"
        text = store.get(key) or b""
        try:
            manifest = decode_versioned(text, _Manifest, CHECKPOINT_FORMAT, f"The checkpoint {store.url_of(key)}")
        except NewerFormat:
            raise
        except InputError:
            return None
        if manifest.digest != _seal(text):
            return None
        rank = self._group.rank if len(manifest.digests) == self._group.workers else 0
        data = store.get(f"{self._folder}{name}/{rank}.safetensors")
        if data is None or _digest(data) != manifest.digests[rank]:
            return None
        return Snapshot(manifest.progress, *_unpack(data)), manifest.workers

    def _prune(self, newest: str) -> None:
        store = self._record.store
        names = {entry.key: entry.key.split("/")[-2] for entry in store.entries(self._folder)}
        old = [
            key
            for key, name in names.items()
            if name != self._last and checkpoint_order(name) < checkpoint_order(newest)
        ]
        # Once there is a verdict, the next generation may be reading them.
        if old and self._record.marker(self._generation + 1) is None:
            store.delete([key for key in old if key.endswith(MANIFEST)])
            store.delete([key for key in old if not key.endswith(MANIFEST)])
