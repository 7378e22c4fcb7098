"""From a 1M x 28 LIBSVM file to a saved model, beside scikit-learn. Whole processes, interleaved."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import machine, timed, timed_train, write_dense_libsvm

ROWS, FEATURES, WORKERS, REPEATS = 1_000_000, 28, 2, 5

PEER = """
import sys
import numpy as np
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression

X, y = load_svmlight_file(sys.argv[1])
model = LogisticRegression().fit(X, y)
np.savez(sys.argv[2], weight=model.coef_, bias=model.intercept_)
print(np.logaddexp(0, (1 - 2 * y) * model.decision_function(X)).mean() + (model.coef_**2).sum() / (2 * len(y)))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = write_dense_libsvm(Path(folder, "data.svm"), ROWS, FEATURES)
        print(f"{machine()}; {data.stat().st_size / 1e6:.0f} MB; medians of {REPEATS}")
        ours, peers = [], []
        for _ in range(REPEATS):
            ours.append(timed_train(data, "--workers", WORKERS, "--out", Path(folder, "model.safetensors")))
            peers.append(timed("-c", PEER, data, Path(folder, "model.npz")))
    our_seconds, peer_seconds = (median(seconds for seconds, _ in runs) for runs in (ours, peers))
    peak = max(rank["peak_mb"] for _, result in ours for rank in result["ranks"]) * 2**20 / 1e6
    print(f"LambdaML      {our_seconds:6.2f} s  objective {ours[0][1]['objective']:.8f}")
    print(f"scikit-learn  {peer_seconds:6.2f} s  objective {float(peers[0][1]):.8f}")
    print(f"speed-up      {peer_seconds / our_seconds:6.2f}")
    print(f"a worker's peak memory: {peak:.0f} MB, beside a shard of {4 * ROWS * FEATURES / WORKERS / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
