"""Time to a target loss on four workers over the parameter server, with and without one that is 5x slower."""

import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import services
from benchmarks.common import timed_train, write_dense_libsvm
from benchmarks.page import medians, publish, table

WORKERS, REPEATS = 4, 3

# A batch is made to take 4 ms, as for a larger model. Sleeping lets four workers share two cores without contending.
PACED = """
import json, os, sys, time
if any(word.endswith("_local_worker.py") for word in sys.orig_argv):
    from lambdaml.algorithms.sgd import Sgd
    seconds = 0.004 * (int(os.environ["SLOWDOWN"]) if json.loads(sys.orig_argv[-2])["rank"] == 1 else 1)
    plain = Sgd.batch_sums
    Sgd.batch_sums = lambda *arguments: (time.sleep(seconds), plain(*arguments))[1]
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, services.cache("thrift") as url:
        data = write_dense_libsvm(Path(folder, "data.svm"), 50_000)
        target = 1.002 * timed_train(data)[1]["objective"]
        Path(folder, "sitecustomize.py").write_text(PACED)
        options = "--workers", WORKERS, "--channel", url, "--target-loss", target, "--lr", 0.05, "--epochs", 100

        def seconds(algorithm: str, slowdown: int) -> float:
            os.environ.update(PYTHONPATH=folder, SLOWDOWN=str(slowdown))
            whole, result = timed_train(data, "--algorithm", algorithm, *options)
            assert result["objective"] <= target
            return whole

        rows = [
            [f"`{name}`", *map("{:.1f}".format, medians(REPEATS, partial(seconds, name, 1), partial(seconds, name, 5)))]
            for name in ("grad-avg", "async", "async-easgd")
        ]
    publish("straggler", table(("seconds", "all alike", "one 5x slower"), rows))


if __name__ == "__main__":
    main()
