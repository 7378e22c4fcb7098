"""From a table to a model, beside the first release, and at ten times the size. Whole processes."""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars

from benchmarks.common import timed, timed_train, train_afresh, write_dense_libsvm
from benchmarks.page import DOCS, Comparison, medians, publish, publish_comparisons, table

FIRST_RELEASE, REPEATS = "a6dcadc", 3

RELEASE = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('lambdaml', run_name='__main__')"


def numbers(rows: int, features: int = 28) -> polars.DataFrame:
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, features))
    labels = X @ random.normal(size=features) / 3 + random.logistic(size=rows) > 0
    return polars.DataFrame(X, [f"f{column}" for column in range(features)]).with_columns(label=labels.astype(int))


def click_log(rows: int) -> polars.DataFrame:
    """13 counts with gaps, and 24 columns of hashes whose frequencies follow Zipf's law."""
    random, columns, scores = np.random.default_rng(0), {}, np.full(rows, -1.0)
    for number in range(13):
        counts = np.floor(random.lognormal(1, 1.5, rows))
        scores += np.log1p(counts) * random.normal() / 8
        gaps = np.where(random.random(rows) < 0.2, np.nan, counts)
        columns[f"i{number}"] = polars.Series(gaps, nan_to_null=True).cast(polars.Int64)
    for number, size in enumerate(np.geomspace(3, 50_000, 24).astype(int)):
        codes = (random.zipf(1.2, rows) - 1) % size
        scores += random.normal(size=size)[codes] / 4
        columns[f"c{number}"] = polars.Series([f"{hash:08x}" for hash in random.integers(2**32, size=size)])[codes]
    return polars.DataFrame({"label": (scores + random.logistic(size=rows) > 0).astype(int), **columns})


def train_with_release(release: Path, path: Path, results: list[dict]) -> float:
    store = path.parent / "store"
    seconds, output = timed("-c", RELEASE, release, "train", path, "--store", store, "--json", "--workers", 2)
    results.append(json.loads(output))
    shutil.rmtree(store)
    return seconds


def beside_release(work: str, path: Path, release: Path, target: float) -> Comparison:
    ours, theirs = list[dict](), list[dict]()
    times = medians(REPEATS, partial(train_afresh, path, ours), partial(train_with_release, release, path, theirs))
    assert ours[0]["converged"] and ours[0]["objective"] <= theirs[0]["objective"] * (1 + 1e-6)
    return Comparison(work, times[0], "the first release", times[1], target)


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=DOCS.parent, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "lambdaml"], check=True)
    return folder


def grow(folder: Path) -> list[tuple[object, ...]]:
    """Each kind of table at a size, and at ten times that."""
    rows = []
    kinds = {"Parquet, 28 numbers": (numbers, 1_000_000, "parquet"), "the click log": (click_log, 200_000, "csv")}
    for name, (make, count, kind) in kinds.items():
        for size in (count, 10 * count):
            getattr(make(size), f"write_{kind}")(path := folder / "data")
            seconds, result = timed_train(path, "--workers", 2)
            peak = max(rank["peak_mb"] for rank in result["ranks"])
            rows.append(
                (name, f"{size:,}", f"{path.stat().st_size / 1e6:,.0f}", f"{seconds:.1f}", f"{peak * 2**20 / 1e6:,.0f}")
            )
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        release, path, frame = unpack_release(folder / "release"), folder / "data", numbers(2_000_000)
        comparisons = []
        for digits, precision in (("all digits", None), ("5 decimals", 5)):
            frame.write_csv(path, float_precision=precision)
            comparisons.append(beside_release(f"CSV, 2M x 28, {digits}", path, release, 1 / 1.1))
        comparisons.append(beside_release("LIBSVM, 1M x 28", write_dense_libsvm(path, 1_000_000), release, 1 / 1.1))
        click_log(1_000_000).write_csv(path)
        comparisons.append(beside_release("the click log", path, release, 2.5))
        publish_comparisons("tables", comparisons)
        publish("table_sizes", table(("data", "rows", "file, MB", "seconds", "a worker's peak, MB"), grow(folder)))


if __name__ == "__main__":
    main()
