"""Where the workers of an asynchronous job agree, with no leader: one small document, replaced by compare-and-swap."""

from typing import Literal

import msgspec
import numpy as np

from lambdaml.jobs.documents import Marker
from lambdaml.jobs.record import Record, new_token
from lambdaml.models.objective import Vector


class Notice(msgspec.Struct, frozen=True, kw_only=True):
    """The copy of the centre that every rank is to score, and what earlier ones scored."""

    copy: str | None = None
    epoch: int = 0
    best_copy: str | None = None
    best_epoch: int = 0
    best_loss: float | None = None
    ending: str | None = None  # once set, the copy is the final model and the notice never changes again
    state: Literal["succeeded", "stopped"] = "succeeded"
    warning: str | None = None
    saved_at: float | None = None  # when someone last took it on to write a checkpoint


class Board:
    def __init__(self, record: Record, marker: Marker) -> None:
        self._store, self._workers = record.store, marker.workers
        self._folder = f"{record.folder}generations/{marker.generation}/board/"
        self._version: str | None = None
        self.notice = Notice()

    def read(self) -> Notice:
        if found := self._store.get_versioned(f"{self._folder}notice.json"):
            self.notice, self._version = msgspec.json.decode(found[0], type=Notice), found[1]
        return self.notice

    def replace(self, notice: Notice) -> bool:
        """Put this in place of the notice last read, unless another has been. Copies that no notice names then go."""
        key, text, old = f"{self._folder}notice.json", msgspec.json.encode(notice), self.notice
        version = self._version
        won = self._store.compare_and_swap(key, version, text) if version else self._store.put_if_absent(key, text)
        if won:
            dropped = {old.copy, old.best_copy} - {notice.copy, notice.best_copy}
        else:
            standing = self.read()
            dropped = {notice.copy} - {old.copy, old.best_copy, standing.copy, standing.best_copy}
        spent = self._tally_keys(old) if won and old.copy not in (None, notice.copy) else []
        self._store.delete([*spent, *(self._folder + copy for copy in dropped if copy)])
        self.read()
        return won

    def add_copy(self, model: Vector) -> str:
        self._store.put(self._folder + (name := new_token()), model.tobytes())
        return name

    def get_copy(self, name: str) -> Vector | None:
        """None if a later notice has dropped it."""
        data = self._store.get(self._folder + name)
        return None if data is None else np.frombuffer(data)

    def post_tally(self, rank: int, tally: Vector) -> None:
        self._store.put(self._tally_keys(self.notice)[rank], tally.tobytes())

    def totals(self) -> Vector | None:
        """The sum of all ranks' tallies for the notice, once they are all in."""
        found = self._store.get_many(keys := self._tally_keys(self.notice))
        if len(found) < len(keys):
            return None
        totals: Vector = np.sum([np.frombuffer(found[key]) for key in keys], axis=0).reshape(-1, 4)
        return totals

    def _tally_keys(self, notice: Notice) -> list[str]:
        subject = f"{notice.copy}.{'final' if notice.ending else 'epoch'}"
        return [f"{self._folder}{subject}/{rank}.tally" for rank in range(self._workers)]
