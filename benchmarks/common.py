"""Generated data and timing, for all benchmarks."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def write_dense_libsvm(path: Path, rows: int, features: int = 28) -> Path:
    """Normal features to six digits, with labels from a logistic model."""
    random = np.random.default_rng(0)
    weights = random.normal(size=features) / 3
    line = "%d " + " ".join(f"{index + 1}:%.6g" for index in range(features)) + "\n"
    with path.open("w") as file:
        for start in range(0, rows, 50_000):
            X = random.normal(size=(min(50_000, rows - start), features))
            y = X @ weights + random.logistic(size=len(X)) > 0
            file.writelines(line % (label, *row) for label, row in zip(y.tolist(), X.tolist(), strict=True))
    return path


def timed(*words: object) -> tuple[float, str]:
    """The seconds that a whole Python process takes, and what it prints."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):  # 3: it reached --max-time
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stdout


def timed_train(data: Path, *options: object) -> tuple[float, dict]:
    seconds, output = timed("-m", "lambdaml", "train", data, "--store", data.parent / "store", "--json", *options)
    return seconds, json.loads(output)


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}"


@contextmanager
def parameter_server() -> Iterator[str]:
    command = [sys.executable, "-m", "lambdaml", "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
