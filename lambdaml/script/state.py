"""What carries a script across restarts."""

import math
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lambdaml.algorithms.base import State
from lambdaml.errors import InputError
from lambdaml.jobs.record import Record
from lambdaml.models import tensor_tree
from lambdaml.stores import open_durable
from lambdaml.sync.gang import STATE_FILE, Gang
from lambdaml.sync.group import Group
from lambdaml.worker.checkpoints import Checkpoints, Progress, Snapshot, unpack


def time_left() -> float:
    """The seconds until ``lambdaml run`` ends this script, to start it again or at ``--max-time``.

    Elsewhere it is infinity. Each rank has its own clock, so do not make a collective call on the strength of it alone.
    """
    gang = Gang.find()
    return max(0.0, gang.expires - time.time()) if gang else math.inf


def save_state(state: Any, *, per_rank: bool = False) -> None:
    """Keep dicts, lists, numbers, text, arrays and tensors for the next start of this script.

    The job has one state, rank 0's, so other ranks need not call this. With ``per_rank``, every rank must
    call it, and each gets its own back. Outside ``lambdaml run`` it does nothing.
    """
    if (gang := Gang.find()) is None or (gang.rank > 0 and not per_rank):
        return
    arrays = tensor_tree.flatten([state, gang.workers if per_rank else None])
    snapshot = Snapshot(Progress(algorithm="script"), State(np.zeros(0)), None, arrays)
    _checkpoints(gang).save(snapshot, _group(gang) if per_rank else None, replicated=not per_rank)


def load_state(default: Any = None) -> Any:
    """The last state that was saved before this start of the script, or else ``default``."""
    if (gang := Gang.find()) is None or gang.restored is None:
        return default
    state, workers = tensor_tree.unflatten(unpack(Path(gang.folder, STATE_FILE).read_bytes())[2])
    if workers not in (None, gang.workers):
        raise InputError(f"Each of {workers} ranks saved its own state. Resume the job with --workers {workers}.")
    return state


@cache
def _checkpoints(gang: Gang) -> Checkpoints:
    record = Record.open(open_durable(gang.store, gang.meter), gang.job)
    marker = record.marker(gang.generation)
    assert marker is not None
    return Checkpoints(record, marker, lambda message: None, gang.restored)


@cache
def _group(gang: Gang) -> Group:
    return gang.open("state")
