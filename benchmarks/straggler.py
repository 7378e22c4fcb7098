"""Time to a target loss on four workers over the parameter server, with and without one that is 5x slower."""

import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import machine, parameter_server, timed_train, write_dense_libsvm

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
    with tempfile.TemporaryDirectory() as folder, parameter_server() as url:
        data = write_dense_libsvm(Path(folder, "data.svm"), 50_000)
        target = 1.002 * timed_train(data)[1]["objective"]
        Path(folder, "sitecustomize.py").write_text(PACED)
        print(f"{machine()}; 50,000 x 28, to within 0.2% of the optimum; whole process, medians of {REPEATS}")
        options = "--workers", WORKERS, "--channel", url, "--target-loss", target, "--lr", 0.05, "--epochs", 100
        for algorithm in ("grad-avg", "async", "async-easgd"):
            for slowdown in (1, 5):
                os.environ.update(PYTHONPATH=folder, SLOWDOWN=str(slowdown))
                runs = [timed_train(data, "--algorithm", algorithm, *options) for _ in range(REPEATS)]
                reached = sum(result["objective"] <= target for _, result in runs)
                seconds, epochs = median(run[0] for run in runs), median(run[1]["epochs"] for run in runs)
                print(f"{algorithm:12} slowdown {slowdown}: {seconds:5.1f} s, {epochs} epochs, reached {reached} times")


if __name__ == "__main__":
    main()
