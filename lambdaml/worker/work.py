"""A claimed rank's work on the channel: a synchronous job's, an asynchronous one's or a script's."""

from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from lambdaml.errors import LambdaMLError, StoreUnavailable
from lambdaml.jobs.documents import Marker, Report
from lambdaml.jobs.record import Record
from lambdaml.stores import open_store
from lambdaml.sync.centre import open_centre
from lambdaml.sync.group import Group, blocked_seconds
from lambdaml.sync.mailbox import Mailbox
from lambdaml.worker.elastic import ElasticLoop
from lambdaml.worker.invocation import Invocation
from lambdaml.worker.loop import Loop, Outcome
from lambdaml.worker.monitor import Monitor
from lambdaml.worker.pace import Pace
from lambdaml.worker.seat import furnish, take_over
from lambdaml.worker.supervisor import Supervisor
from lambdaml.worker.trainer import Trainer

_PHASES = {"loading": "load", "saving": "save", "handing over": "save"}  # by the worker's state


class Work:
    def __init__(self, record: Record, marker: Marker, rank: int, invocation: Invocation) -> None:
        self._record, self._marker, self._rank, self._invocation = record, marker, rank, invocation
        self._prefix = f"{record.messages}{marker.generation}"
        self._centre_key = f"{self._prefix}/centre"
        # No deadline of its own before the job's: a slow peer is not a dead one, and the monitor ends the wait.
        self._timeout = marker.options.max_time + marker.options.start_timeout

    def do(self, monitor: Monitor) -> Outcome:
        record, marker, invocation = self._record, self._marker, self._invocation
        with ExitStack() as stack:
            channel = stack.enter_context(open_store(record.channel(marker), invocation.meter, invocation.password))
            mailbox = Mailbox(
                channel,
                self._prefix,
                job=record.name,
                rank=self._rank,
                workers=marker.workers,
                timeout=self._timeout,
                watch=monitor.check,
            )
            stack.callback(self._abandon, mailbox)
            stack.enter_context(np.errstate(all="ignore"))  # NaN is caught in the loss
            group = Group(mailbox, marker.options.pattern)
            monitor.tracer.waited = partial(blocked_seconds, group)
            try:
                if marker.is_asynchronous:
                    return self._train_without_barrier(monitor, mailbox, group)
                outcome = self._work_in_step(monitor, mailbox, group)
            finally:
                monitor.tracer.lap(_PHASES.get(monitor.state, "compute"))
                monitor.save_trace()
            monitor.log(outcome.reason)
            monitor.save_log()
            monitor.beat()  # before closing, since rank 0 then adds up everyone's usage
            with suppress(StoreUnavailable):  # the work is done, and what a cache keeps expires
                self._close(mailbox)
            return outcome

    def remove_centre(self) -> None:
        """Of a generation that did not end in good order. A cache cannot list it for the verdict's writer."""
        url, password = self._record.channel(self._marker), self._invocation.password
        with suppress(LambdaMLError), open_store(url, password=password) as channel:
            channel.delete([self._centre_key])

    def _work_in_step(self, monitor: Monitor, mailbox: Mailbox, group: Group) -> Outcome:
        record, marker, invocation = self._record, self._marker, self._invocation
        if record.spec.script:
            return Supervisor(record, marker, group, monitor, invocation).run()
        trainer = Trainer(record, marker, group, monitor, invocation.meter)
        return Loop(marker, trainer, group, mailbox, monitor, Pace(marker, invocation, monitor)).run()

    def _train_without_barrier(self, monitor: Monitor, mailbox: Mailbox, group: Group) -> Outcome:
        record, marker, invocation = self._record, self._marker, self._invocation
        centre = open_centre(mailbox.store, self._centre_key, marker.workers, self._timeout, monitor.check)
        if monitor.replaceable:
            seat = take_over(record, marker, self._rank)
        else:
            trainer = Trainer(record, marker, group, monitor, invocation.meter)
            seat = furnish(record, marker, trainer, group, centre, mailbox.rounds)
            self._close(mailbox)
            monitor.replaceable = True
        if invocation.is_guest:
            return Outcome("vacant", f"Rank {self._rank} was late, and another prepared its shard.", Report())
        pace = Pace(marker, invocation, monitor)
        outcome = ElasticLoop(record, marker, self._rank, seat, centre, monitor, pace).run()
        if outcome.state != "vacant":
            mailbox.store.delete([self._centre_key])
        return outcome

    def _close(self, mailbox: Mailbox) -> None:
        mailbox.close(min(self._marker.options.worker_timeout, self._invocation.time_left() / 2))

    @staticmethod
    def _abandon(mailbox: Mailbox) -> None:
        with suppress(LambdaMLError):
            mailbox.abandon()
