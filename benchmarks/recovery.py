"""What fault tolerance costs an undisturbed job, and how long a planned hand-over takes."""

import os
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.common import machine, timed_train, write_dense_libsvm

REPEATS = 7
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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = write_dense_libsvm(Path(folder, "data.svm"), 1_000_000)
        print(f"{machine()}; grad-avg on 1M x 28, 2 workers")
        options = "--epochs", 60, "--checkpoint-every", 2
        pairs = [[train_with(patch, data, *options)[0] for patch in ("", UNPROTECTED)] for _ in range(REPEATS)]
        protected, bare = (median(times) for times in zip(*pairs, strict=True))
        costs = sorted(100 * (ours / base - 1) for ours, base in pairs)
        print(f"with heartbeats and a checkpoint every 2 s {protected:.2f} s, without any {bare:.2f} s")
        print(f"cost: median of {REPEATS} pairs {median(costs):.1f}%, from {costs[0]:.1f}% to {costs[-1]:.1f}%")

        train_with(STOPWATCH, data, "--epochs", 150, "--lifetime", 6)
        steps = [line.split() for line in Path(folder, "steps").read_text().splitlines()]
        gaps = [float(b[1]) - float(a[1]) for a, b in pairwise(steps) if a[0] != b[0]]
        print(f"hand-over, from one generation's last step to the next's first: median {median(gaps):.2f} s, ", end="")
        print(f"longest {max(gaps):.2f} s of {len(gaps)}")


if __name__ == "__main__":
    main()
