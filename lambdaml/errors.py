"""Our errors. Each message names the cause and, where there is one, the remedy."""

import os
import signal
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class LambdaMLError(Exception):
    """The base of every error that LambdaML raises on purpose."""


class InputError(LambdaMLError, ValueError):
    """An option, an event or a file is wrong. Trying again will not help."""


class StoreError(LambdaMLError):
    """A store or channel refused a request or could not be reached."""


class StoreUnavailable(StoreError):
    """A transient store failure: throttling, a lost connection, a restart."""


class ContactLost(StoreError):
    """The store stopped answering a command that watched a job. The job itself may be running still."""


class SyncError(LambdaMLError):
    """A collective could not finish. ``missing`` holds the ranks whose messages never came."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)


class MessageLost(SyncError):
    """A cache dropped a message before everyone had read it."""


class JobError(LambdaMLError):
    """A job started and then failed."""


def is_on_lambda() -> bool:
    """Whether this process runs in a function, or in a rehearsal of one. Causes and remedies differ there."""
    return "AWS_LAMBDA_FUNCTION_NAME" in os.environ


def counted(count: int, plural: str) -> str:
    """``1 worker`` or ``2 workers``, for a noun whose plural only adds an s."""
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def by_count(count: int, singular: str, plural: str) -> str:
    """The words that agree with that many things, such as ``has`` or ``have``."""
    return singular if count == 1 else plural


def abridge(names: Sequence[str], most: int) -> str:
    """``a, b, c``, or ``a, b and 7 more`` if there are more than ``most``."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3`` or ``ranks 1, 2``, cut short when there are many."""
    ordered = sorted(set(ranks))
    shown = abridge([*map(str, ordered)], 20)
    return f"rank {shown}" if len(ordered) == 1 else f"ranks {shown}"


def describe_exit(status: int) -> str:
    """Completes "The process ...". A negative status is a signal's number, as in ``subprocess``."""
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
