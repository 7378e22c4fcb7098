"""Generated data and timing, for all benchmarks."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from lambdaml.client.history import read_history
from lambdaml.runtime.trace import PHASES
from lambdaml.stores import open_durable
from lambdaml.tasks import JobRecord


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


def write_sparse_libsvm(path: Path, rows: int, features: int, nonzeros: int) -> Path:
    """Uniformly drawn columns with values from 0 to 1, and labels from a logistic model."""
    random = np.random.default_rng(0)
    weights, line = random.normal(size=features + 1) / 2, "%d" + " %d:%.6g" * nonzeros + "\n"
    with path.open("w") as file:
        for start in range(0, rows, 20_000):
            shape = min(20_000, rows - start), nonzeros
            columns = np.sort(random.integers(1, features - nonzeros + 2, shape), axis=1) + np.arange(nonzeros)
            values = random.random(shape)
            y = (values * weights[columns]).sum(axis=1) + random.logistic(size=shape[0]) > 0
            pairs = np.stack((columns, values), axis=2).reshape(shape[0], -1)
            file.writelines(line % (label, *row) for label, row in zip(y.tolist(), pairs.tolist(), strict=True))
    return path


def as_csv(libsvm: Path) -> Path:
    """Of a dense file."""
    lines = (line.split() for line in libsvm.read_text().splitlines())
    path = libsvm.with_suffix(".csv")
    path.write_text("".join(",".join(cell.rpartition(":")[2] for cell in line) + "\n" for line in lines))
    return path


def write_dense_arrays(folder: Path, rows: int, features: int = 28) -> Path:
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, features), np.float32)
    np.save(folder / "X.npy", X)
    np.save(folder / "y.npy", X @ random.normal(size=features) / 3 + random.logistic(size=rows) > 0)
    return folder / "X.npy"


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


def train_afresh(data: Path, results: list[dict], *options: object) -> float:
    """Time a job on two workers, and append its result. Its store is deleted, so that the disk does not fill up."""
    seconds, result = timed_train(data, "--workers", 2, *options)
    results.append(result | {"process_seconds": seconds, "phases": phases(result)})
    shutil.rmtree(data.parent / "store")
    return seconds


def _record(result: dict) -> JobRecord:
    return JobRecord.open(open_durable(result["store"]), result["job"])


def counts_of(result: dict) -> dict[str, float]:
    return _record(result).latest().counts


def training_seconds(result: dict) -> float:
    """From the end of loading to the last round: without start-up, and without scoring and saving the model."""
    history = read_history(_record(result))
    own = [span for span in history.timeline if span["rank"] == 0]
    loading = [span for span in own if span["load"]][-1]
    return history.progress[-1]["seconds"] - (loading["end"] - loading["compute"])


def phases(result: dict, *, training_only: bool = False) -> dict[str, float]:
    """The average worker's seconds in each."""
    spans = read_history(_record(result)).timeline
    spans = [span for span in spans if not (training_only and (span["load"] or span["save"]))]
    return {phase: sum(span[phase] for span in spans) / result["workers"] for phase in PHASES}
