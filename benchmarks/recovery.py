"""What fault tolerance costs an undisturbed job, and how long a planned hand-over takes."""

import os
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.common import machine, timed_train, write_dense_libsvm

REPEATS = 5
JOB = "--workers", 2, "--algorithm", "grad-avg", "--batch-size", 2000

# The product has no switch for this. Python runs the file first in each worker.
UNPROTECTED = """
import sys
if any(word.endswith("_local_worker.py") for word in sys.orig_argv):
    from lambdaml.worker import monitor, pace, trainer
    monitor.Monitor._run = lambda self: None
    pace.Pace.signals = lambda self: 0
    trainer.Trainer.checkpoint = lambda self, *_, **__: None
"""

# Adds up a worker's time in checkpoints, signals and the monitor's thread, as if all of it held training up.
ACCOUNTED = """
import os, sys, time
if any(word.endswith("_local_worker.py") for word in sys.orig_argv):
    from lambdaml.worker import monitor, pace, trainer
    spent = [0.0]
    def account(owner, name, clock):
        plain = getattr(owner, name)
        def timed(*arguments, **keywords):
            started = clock()
            result = plain(*arguments, **keywords)
            took = clock() - started
            spent[0] += took
            return result
        setattr(owner, name, timed)
    account(monitor.Monitor, "_run", time.thread_time)
    account(pace.Pace, "signals", time.perf_counter)
    account(pace.Pace, "decided", time.perf_counter)
    account(trainer.Trainer, "checkpoint", time.perf_counter)
    leave, log = os._exit, open(os.path.join(os.path.dirname(__file__), "spent"), "a", buffering=1)
    os._exit = lambda status: (print(spent[0], file=log), leave(status))
"""

# Notes when rank 0 ends each step.
STOPWATCH = """
import json, os, sys, time
is_worker = any(word.endswith("_local_worker.py") for word in sys.orig_argv)
if is_worker and (event := json.loads(sys.orig_argv[-2]))["rank"] == 0:
    from lambdaml.worker.trainer import Trainer
    step, log = Trainer.step, open(os.path.join(os.path.dirname(__file__), "steps"), "a", buffering=1)
    Trainer.step = lambda self: (step(self), print(event["generation"], time.time(), file=log))
"""


def train_with(patch: str, data: Path, *options: object) -> tuple[float, dict]:
    (data.parent / "sitecustomize.py").write_text(patch)
    os.environ["PYTHONPATH"] = str(data.parent)
    return timed_train(data, *JOB, *options)


def last_spent(data: Path) -> float:
    return max(map(float, (data.parent / "spent").read_text().split()[-2:]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = write_dense_libsvm(Path(folder, "data.svm"), 1_000_000)
        print(f"{machine()}; grad-avg on 1M x 28, 2 workers")
        options = "--epochs", 40, "--checkpoint-every", 5
        shares, differences = [], []
        for repeat in range(REPEATS):
            order = (ACCOUNTED, UNPROTECTED) if repeat % 2 else (UNPROTECTED, ACCOUNTED)
            seconds = {patch: train_with(patch, data, *options)[0] for patch in order}
            shares.append(100 * last_spent(data) / seconds[ACCOUNTED])
            differences.append(100 * (seconds[ACCOUNTED] / seconds[UNPROTECTED] - 1))
        print(f"a job of about {seconds[ACCOUNTED]:.0f} s with a checkpoint every 5 s, {REPEATS} times")
        for title, values in (("time inside fault tolerance", shares), ("longer than without it", differences)):
            print(f"{title}: median {median(values):.1f}%, from {min(values):.1f}% to {max(values):.1f}%")

        whole, _ = train_with(ACCOUNTED, data, "--epochs", 10**6, "--max-time", 70)
        print(f"with the default options, in a job of {whole:.0f} s: {100 * last_spent(data) / whole:.1f}% inside it")

        train_with(STOPWATCH, data, "--epochs", 100, "--lifetime", 6)
        steps = [line.split() for line in Path(folder, "steps").read_text().splitlines()]
        gaps = [float(b[1]) - float(a[1]) for a, b in pairwise(steps) if a[0] != b[0]]
        print(f"hand-over, from one generation's last step to the next's first: median {median(gaps):.2f} s, ", end="")
        print(f"longest {max(gaps):.2f} s of {len(gaps)}")


if __name__ == "__main__":
    main()
