"""Poisson regression beside glum, the choice of a penalty beside scikit-learn, and retraining. Whole processes."""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars

import lambdaml
from benchmarks.common import timed, train_afresh
from benchmarks.page import Comparison, medians, publish, publish_comparisons, table
from benchmarks.tables import click_log, numbers

ROWS, REPEATS = 1_000_000, 3

GLUM = """
import sys
import numpy as np
import polars
from glum import GeneralizedLinearRegressor

frame = polars.read_parquet(sys.argv[1])
X, y, offset = frame.drop("label", "years").to_numpy(), frame["label"].to_numpy(), np.log(frame["years"].to_numpy())
model = GeneralizedLinearRegressor(family="poisson", alpha=1 / len(y), l1_ratio=0).fit(X, y, offset=offset)
print(model.coef_.tolist())
"""
SCIKIT_LEARN = """
import json, sys
import polars
from sklearn.linear_model import LogisticRegressionCV

frame = polars.read_parquet(sys.argv[1])
Cs = sorted(1 / (l2 * 0.8 * len(frame)) for l2 in json.loads(sys.argv[2]))
LogisticRegressionCV(Cs=Cs, cv=5, scoring="neg_log_loss").fit(frame.drop("label").to_numpy(), frame["label"].to_numpy())
"""


def train(path: Path, results: list[dict], *options: object) -> float:
    seconds = train_afresh(path, results, "--label", "label", *options)
    assert results[-1]["converged"]
    return seconds


def beside_glum(path: Path) -> Comparison:
    random, frame, weights = np.random.default_rng(1), numbers(ROWS).drop("label"), list[list[float]]()
    years = random.uniform(0.1, 1, ROWS)
    claims = random.poisson(years * np.exp(frame.to_numpy() @ random.normal(size=frame.width) / 8 - 1.5))
    frame.with_columns(years=years, label=claims).write_parquet(path)

    def glum() -> float:
        seconds, output = timed("-c", GLUM, path)
        weights.append(json.loads(output))
        return seconds

    options = "--model", "poisson", "--exposure", "years", "--out", (model := path.with_name("poisson"))
    ours, theirs = medians(REPEATS, lambda: train(path, [], *options), glum)
    np.testing.assert_allclose(lambdaml.load(model).weight[0], weights[0], atol=1e-4)
    return Comparison("Poisson, 1M x 28", ours, "Polars and glum", theirs, 2)


def beside_scikit_learn(path: Path) -> Comparison:
    numbers(ROWS).write_parquet(path)
    results, options = list[dict](), ("--l2", "auto", "--folds", 5)

    def peer() -> float:
        return timed("-c", SCIKIT_LEARN, path, json.dumps([point["l2"] for point in results[0]["l2_path"]]))[0]

    ours, theirs = medians(REPEATS, lambda: train(path, results, *options), peer)
    work = f"`--l2 auto --folds 5`, 1M x 28, {len(results[0]['l2_path'])} penalties"
    return Comparison(work, ours, "Polars and `LogisticRegressionCV`", theirs, 3)


def retrain(name: str, frame: polars.DataFrame, path: Path) -> tuple[object, ...]:
    """The thirtieth day's rows are added to those of 29."""
    results, model = list[dict](), path.with_name("yesterday")
    frame[: len(frame) * 29 // 30].write_parquet(path)
    train(path, results, "--out", model)
    frame.write_parquet(path)
    seconds = train(path, results), train(path, results, "--init", model)
    _, cold, warm = results
    assert abs(warm["objective"] / cold["objective"] - 1) < 1e-5
    return name, *(
        f"{each['rounds']} rounds, {each['epochs']} passes, {time:.1f} s"
        for each, time in zip((cold, warm), seconds, strict=True)
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "data"
        publish_comparisons("validation", [beside_glum(path), beside_scikit_learn(path)])
        tables = {"1M x 28, `newton`": numbers(ROWS), "the click log, 300,000 rows, `lbfgs`": click_log(300_000)}
        rows = [retrain(title, frame, path) for title, frame in tables.items()]
        publish("retraining", table(("data", "from zero", "with `--init`"), rows))


if __name__ == "__main__":
    main()
