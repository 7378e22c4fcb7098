"""All that a rank of an asynchronous job needs, kept in the store so that anyone can take the rank over."""

from typing import NamedTuple

import msgspec
import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.errors import SyncError
from lambdaml.jobs.documents import Marker
from lambdaml.jobs.record import Record
from lambdaml.models import tensor_file
from lambdaml.models.scaling import Moments
from lambdaml.sync.centre import Centre
from lambdaml.sync.group import Group
from lambdaml.worker.board import Board, Notice
from lambdaml.worker.checkpoints import Progress
from lambdaml.worker.shard_cache import ShardCache
from lambdaml.worker.trainer import Trainer
from lambdaml.worker.workload import Workload


class Seat(NamedTuple):
    workload: Workload
    progress: Progress
    first: State  # at the start of this generation; its model is of no use, since the centre has moved on


class _Agreed(msgspec.Struct):
    progress: Progress
    step: int
    epoch: int
    shard_rows: list[int]
    target_mean: float
    target_variance: float


def _key(record: Record, marker: Marker) -> str:
    return f"{record.folder}generations/{marker.generation}/seat.safetensors"


def furnish(record: Record, marker: Marker, trainer: Trainer, group: Group, centre: Centre, rounds: int) -> Seat:
    """Save what the gang has agreed on, and create the centre. These ranks' last collective ends it."""
    trainer.save_shard()
    state, moments = trainer.state, trainer.workload.moments
    trainer.progress.rounds += rounds + 1
    if group.rank == 0:
        targets = float(moments.target_mean), float(moments.target_variance)
        agreed = _Agreed(trainer.progress, state.step, state.epoch, moments.shard_rows, *targets)
        arrays = {"mean": moments.mean, "variance": moments.variance, **state.memory}
        record.store.put(_key(record, marker), tensor_file.pack(arrays, msgspec.json.encode(agreed)))
        centre.create(state.model.astype(np.float64))
        if trainer.best_model is not None:
            board, progress = Board(record, marker), trainer.progress
            best_copy, best_epoch = board.add_copy(trainer.best_model), state.epoch - progress.stale_epochs
            board.replace(Notice(best_copy=best_copy, best_epoch=best_epoch, best_loss=progress.best_loss))
    group.barrier()
    return Seat(trainer.workload, trainer.progress, state)


def take_over(record: Record, marker: Marker, rank: int) -> Seat:
    try:
        arrays, text = tensor_file.unpack(record.store.get(_key(record, marker)) or b"")
        shard = ShardCache(record, marker, rank).load()
    except ValueError:
        shard = None
    if shard is None:
        raise SyncError(f"What rank {rank} needs to join is damaged.")  # a new generation sets it up again
    agreed = msgspec.json.decode(text, type=_Agreed)
    mean, variance = arrays.pop("mean"), arrays.pop("variance")
    moments = Moments(agreed.shard_rows, mean, variance, agreed.target_mean, agreed.target_variance)
    first = State(np.zeros(0), step=agreed.step, epoch=agreed.epoch, memory=arrays)
    return Seat(Workload(record, marker, shard, moments), agreed.progress, first)
