"""Trees beside LightGBM with two threads, and the two algorithms in a rehearsal. Whole processes."""

import tempfile
from pathlib import Path

import numpy as np
import polars
from sklearn.metrics import roc_auc_score

import lambdaml
from benchmarks.common import timed, train_afresh
from benchmarks.page import Comparison, medians, publish, publish_comparisons, table

ROWS, TEST_ROWS, REPEATS = 2_000_000, 200_000, 3
REHEARSALS = (("leaf-refit", "s3"), ("data-parallel", "s3"), ("leaf-refit", "redis"), ("data-parallel", "redis"))

PEER = """
import sys
import lightgbm, polars

frame = polars.read_parquet(sys.argv[1])
rows = lightgbm.Dataset(frame.drop("label").to_numpy(), frame["label"].to_numpy())
lightgbm.train({"objective": "binary", "num_threads": 2, "verbosity": -1}, rows, 100).save_model(sys.argv[2])
"""


def interactions(rows: int, seed: int) -> polars.DataFrame:
    """28 normal features. The log-odds have lines, steps, waves and products of them."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, 28), np.float32)
    score = X[:, :8].sum(axis=1) / 4 + np.sin(2 * X[:, 8:12]).sum(axis=1) / 2
    score += (X[:, 12:16] * (X[:, 16:20] > 0)).sum(axis=1) / 2 + X[:, 0] * X[:, 8] / 2
    return polars.from_numpy(X).with_columns(label=(score + random.logistic(size=rows) > 0).astype(np.int8))


def train(path: Path, results: list[dict], *options: object) -> float:
    out = path.with_name("model")
    seconds = train_afresh(path, results, "--model", "trees", "--label", "label", "--out", out, *options)
    assert (results[-1]["state"], results[-1]["epochs"]) == ("succeeded", 100)
    test = interactions(TEST_ROWS, 1)
    results[-1]["auc"] = roc_auc_score(test["label"], lambdaml.load(out).predict_proba(test)[:, 1])
    return seconds


def peer_auc(path: Path) -> float:
    import lightgbm

    test = interactions(TEST_ROWS, 1)
    return roc_auc_score(test["label"], lightgbm.Booster(model_file=path).predict(test.drop("label").to_numpy()))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, saved, results = Path(folder, "rows.parquet"), Path(folder, "model.txt"), list[dict]()
        interactions(ROWS, 0).write_parquet(path)
        ours, theirs = medians(REPEATS, lambda: train(path, results), lambda: timed("-c", PEER, path, saved)[0])
        rows, times = [("LightGBM, two threads", "", f"{theirs:.0f}", "", "", f"{peer_auc(saved):.4f}")], {}
        for algorithm, channel in REHEARSALS:
            options = "--on", "rehearsal", "--algorithm", algorithm, "--channel", channel
            times[algorithm, channel] = seconds = train(path, results, *options)
            rounds, cost, auc = results[-1]["rounds"], results[-1]["usage"]["cost_usd"], results[-1]["auc"]
            rows.append(
                (f"`{algorithm}`", channel, f"{seconds:.0f}", f"{rounds:,}", f"{1000 * cost:.1f}", f"{auc:.4f}")
            )
    comparisons = [
        Comparison("100 trees, 2M x 28", ours, "Polars and LightGBM", theirs, 1 / 1.5),
        Comparison("`leaf-refit`, rehearsed S3", times[REHEARSALS[0]], "`data-parallel`", times[REHEARSALS[1]], 10),
    ]
    publish_comparisons("trees", comparisons)
    publish("trees", table(("", "channel", "s", "rounds", "m$", "test AUC"), rows), "choosing.md")


if __name__ == "__main__":
    main()
