"""From a file to a model, beside scikit-learn behind today's readers. Whole processes."""

import json
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import polars

import lambdaml
from benchmarks.common import timed, train_afresh
from benchmarks.page import Comparison, medians, publish, publish_comparisons, table
from benchmarks.tables import click_log, numbers

GAP, REPEATS = 1e-4, 5

# It saves its weights, which are checked outside its time, and prints its peak memory.
POLARS = """
import sys
import numpy as np
import polars
from sklearn.linear_model import LogisticRegression

if sys.argv[2] == "csv":
    frame = polars.read_csv(sys.argv[1], schema_overrides=[polars.Float32] * 28 + [polars.Int8])
else:
    frame = polars.read_parquet(sys.argv[1]).cast({polars.Float64: polars.Float32})
model = LogisticRegression().fit(frame.drop("label").to_numpy(), frame["label"].to_numpy())
np.savez(sys.argv[1] + ".npz", weight=model.coef_[0], bias=model.intercept_[0])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
ONLY_READ = """
import sys
import numpy
from pyarrow import csv, parquet

(csv.read_csv if sys.argv[2] == "csv" else parquet.read_table)(sys.argv[1])
"""
ARROW = """
import sys
import numpy as np
import pyarrow.compute, pyarrow.csv
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

words = {f"c{number}": pyarrow.string() for number in range(24)}
log = pyarrow.csv.read_csv(sys.argv[1], convert_options=pyarrow.csv.ConvertOptions(column_types=words))
y, rows, width = log["label"].to_numpy(), len(log), 13
indices, values = np.empty((37, rows), np.int32), np.ones((37, rows))
for number in range(13):
    counts = log[f"i{number}"].cast("float64")
    counts = counts.fill_null(pyarrow.compute.mean(counts)).to_numpy()
    indices[number], values[number] = number, (counts - counts.mean()) / counts.std()
for number, name in enumerate(words, 13):
    codes = log[name].combine_chunks().dictionary_encode()
    indices[number], width = codes.indices.to_numpy() + width, width + len(codes.dictionary)
X = csr_array((values.T.ravel(), indices.T.ravel(), np.arange(rows + 1, dtype=np.int32) * 37), (rows, width))
model = LogisticRegression(solver="newton-cg", tol=1e-9, max_iter=8).fit(X, y)
print(np.logaddexp(0, (1 - 2 * y) * model.decision_function(X)).mean() + np.square(model.coef_).sum() / (2 * rows))
"""
SMALL = """
import sys
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression

LogisticRegression().fit(*load_svmlight_file(sys.argv[1]))
"""
K_MEANS = """
import json, sys
import numpy as np
import polars
from sklearn.cluster import KMeans

model = KMeans(100, init=np.load(sys.argv[2]), n_init=1).fit(polars.read_parquet(sys.argv[1]).to_numpy(order="c"))
print(json.dumps([float(model.inertia_), model.n_iter_]))
"""


def train(path: Path, runs: list[dict], *options: object) -> float:
    seconds = train_afresh(path, runs, *options)
    assert runs[-1]["converged"]
    return seconds


def peer(outputs: list[str], script: str, *words: object) -> float:
    seconds, output = timed("-c", script, *words)
    outputs.append(output)
    return seconds


class Dense(NamedTuple):
    comparison: Comparison
    memory: tuple[object, ...]
    time_spent: tuple[object, ...]


def on_numbers(work: str, frame: polars.DataFrame, path: Path, kind: str, target: float) -> Dense:
    runs, peaks = list[dict](), list[str]()
    ours, theirs, reading = medians(
        REPEATS,
        lambda: train(path, runs),
        lambda: peer(peaks, POLARS, path, kind),
        lambda: peer([], ONLY_READ, path, kind),
    )
    saved, y = np.load(f"{path}.npz"), frame["label"].to_numpy()
    scores = frame.drop("label").to_numpy() @ saved["weight"] + saved["bias"]
    objective = np.logaddexp(0, (1 - 2 * y) * scores).mean() + np.square(saved["weight"]).sum() / (2 * len(y))
    assert abs(objective / runs[0]["objective"] - 1) < GAP

    own_peak = median(sum(rank["peak_mb"] for rank in run["ranks"]) for run in runs) * 2**20 / 1e6
    their_peak = median(map(int, peaks)) * 1024 / 1e6
    share = own_peak / their_peak
    memory = work, f"{own_peak:,.0f}", f"{their_peak:,.0f}", f"{share:.2f}", "yes" if share <= 1 / 3 else "**no**"
    spent = [median(run["process_seconds"] - sum(run["phases"].values()) for run in runs)]
    spent += [median(run["phases"][phase] for run in runs) for phase in ("load", "compute", "wait", "save")]
    time_spent = work, *(f"{seconds:.2f}" for seconds in (theirs / target, reading, *spent))
    return Dense(Comparison(work, ours, "Polars and scikit-learn", theirs, target), memory, time_spent)


def on_clicks(path: Path) -> Comparison:
    """The peer is slow, so it runs once, and may stop a little short of our objective."""
    click_log(1_000_000).write_csv(path)
    runs = list[dict]()
    (ours,) = medians(3, lambda: train(path, runs))
    theirs, objective = timed("-c", ARROW, path)
    assert 0 < float(objective) / runs[0]["objective"] - 1 < 10 * GAP
    return Comparison("the click log", ours, "Arrow and scikit-learn", theirs, 4)


def write_like_a9a(path: Path) -> None:
    """As large as that data set: 32,561 rows, and 14 categories in 123 indicators."""
    random = np.random.default_rng(0)
    sizes = np.array([5, 8, 5, 16, 5, 7, 14, 6, 5, 2, 2, 2, 5, 41])
    columns = (random.zipf(1.5, (32_561, 14)) - 1) % sizes + np.cumsum(sizes) - sizes
    labels = random.normal(size=123)[columns].sum(axis=1) / 2 + random.logistic(size=len(columns)) > 0
    line = "%+d" + " %d:1" * 14 + "\n"
    rows = np.column_stack((2 * labels - 1, columns + 1)).tolist()
    path.write_text("".join(line % tuple(row) for row in rows))


def on_a_small_file(path: Path) -> Comparison:
    ours, theirs = medians(2 * REPEATS - 1, lambda: train(path, []), lambda: peer([], SMALL, path))
    return Comparison("a small LIBSVM file", ours, "scikit-learn", theirs, 1)


def on_clusters(path: Path) -> Comparison:
    """The rows lie in 100 overlapping groups."""
    random, start = np.random.default_rng(0), path.with_name("start")
    rows = random.normal(size=(100, 28))[random.integers(100, size=1_000_000)] + random.normal(size=(1_000_000, 28))
    (frame := polars.from_numpy(rows.astype(np.float32))).write_parquet(path)
    lambdaml.train(frame[:1000], model="kmeans", clusters=100, out=start, store=path.with_name("other store"))
    np.save(f"{start}.npy", lambdaml.load(start).centers.astype(np.float32))
    runs, outputs = list[dict](), list[str]()
    ours, theirs = medians(
        REPEATS,
        lambda: train(path, runs, "--model", "kmeans", "--clusters", 100, "--init", start),
        lambda: peer(outputs, K_MEANS, path, f"{start}.npy"),
    )
    inertia, iterations = json.loads(outputs[0])
    assert abs(inertia / len(rows) / runs[0]["objective"] - 1) < 10 * GAP  # the peer sums in float32
    return Comparison(f"k-means, 1M x 28, {iterations} iterations", ours, "Polars and scikit-learn", theirs, 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, frame, dense = Path(folder, "data"), numbers(2_000_000), []
        for digits, precision in (("all digits", None), ("5 decimals", 5)):
            frame.write_csv(path, float_precision=precision)
            dense.append(on_numbers(f"CSV, 2M x 28, {digits}", frame, path, "csv", 3))
        frame.write_parquet(path)
        dense.append(on_numbers("Parquet, 2M x 28", frame, path, "parquet", 2.5))
        write_like_a9a(path)
        others = [on_a_small_file(path), on_clusters(path), on_clicks(path)]
    publish_comparisons("peers", [*(each.comparison for each in dense), *others])
    header = "work", "both workers, MB", "the peer, MB", "share", "within a third"
    publish("peer_memory", table(header, [each.memory for each in dense[:2]]))
    header = "seconds", "the target allows", "Arrow only reads", "start-up", "loading", "solving", "waiting", "scoring"
    publish("time_spent", table(header, [each.time_spent for each in dense]))


if __name__ == "__main__":
    main()
