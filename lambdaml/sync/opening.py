"""A group on a prefix that is its run's alone: telling the others of a failure, and cleaning up."""

import logging
from contextlib import suppress
from typing import NamedTuple

from lambdaml.errors import LambdaMLError, SyncError, name_ranks
from lambdaml.stores import Store
from lambdaml.sync.group import Group
from lambdaml.sync.mailbox import Mailbox

_log = logging.getLogger("lambdaml")


class Member(NamedTuple):
    job: str
    rank: int
    workers: int


def open_group(
    store: Store, prefix: str, member: Member, timeout: float, pattern: str, compress: str | None = None
) -> Group:
    """The group owns the store from now on."""
    job, rank, workers = member

    def watch() -> None:
        if report := store.get(f"{prefix}/failed"):
            missing, _, reason = report.decode(errors="replace").partition("\n")
            raise SyncError(reason, map(int, missing.split()))

    mailbox = Mailbox(store, prefix, job=job, rank=rank, workers=workers, timeout=timeout, watch=watch)

    def leave(error: BaseException | None) -> None:
        with store:
            if error is not None:
                with suppress(LambdaMLError):  # the first error is the one to show
                    store.put_if_absent(f"{prefix}/failed", _report(job, rank, error))
                    mailbox.abandon()
            elif late := mailbox.close(timeout):
                _log.warning("Job %r: %s did not close, so a few messages remain.", job, name_ranks(late))
            elif rank == 0:
                store.delete([f"{prefix}/go"])

    return Group(mailbox, pattern, leave, compress)


def _report(job: str, rank: int, error: BaseException) -> bytes:
    """What the other ranks are told. A stranger's exception may hold a secret, so only its type is."""
    if isinstance(error, SyncError):
        return f"{' '.join(map(str, error.missing))}\n{error}".encode()
    return f"{rank}\nJob {job!r}: rank {rank} left with {type(error).__name__}. Its log has the cause.".encode()
