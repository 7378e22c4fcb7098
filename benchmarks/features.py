"""From raw columns to a model: a click log beside Vowpal Wabbit, and text beside scikit-learn. Whole processes."""

import tempfile
from pathlib import Path

import numpy as np
import polars

from benchmarks.common import timed, train_afresh
from benchmarks.page import Comparison, medians, publish, publish_comparisons, table

REPEATS = 3
CLICKS, TEST_CLICKS = 2_000_000, 200_000

VOWPAL_WABBIT = """
import sys
from vowpalwabbit import Workspace

Workspace(arg_list=[*sys.argv[1:], "--loss_function", "logistic", "--quiet"]).finish()
"""
SCIKIT_LEARN = """
import sys
import polars
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

train, test = map(polars.read_csv, sys.argv[1:])
words = HashingVectorizer(ngram_range=(1, 2), binary=True, norm=None, alternate_sign=False)
model = LogisticRegression().fit(words.transform(train["text"]), train["label"])
print(roc_auc_score(test["label"], model.decision_function(words.transform(test["text"]))))
"""


def wide_click_log(rows: int) -> polars.DataFrame:
    """24 columns of hashes whose frequencies follow Zipf's law. The widest are like the ids of users and devices."""
    random, columns, scores = np.random.default_rng(0), {}, np.full(rows, -1.0)
    for number, size in enumerate(np.geomspace(3, 20_000_000, 24).astype(int)):
        codes = (random.zipf(1.07, rows) - 1) % size
        scores += random.standard_normal(size, np.float32)[codes] / 4
        distinct, places = np.unique(codes, return_inverse=True)
        hashes = (distinct * 2654435761 + number) % 2**32
        columns[f"c{number}"] = polars.Series([f"{each:08x}" for each in hashes.tolist()])[places]
    return polars.DataFrame({"label": (scores + random.logistic(size=rows) > 0).astype(int), **columns})


def reviews(rows: int, vocabulary: int = 50_000) -> polars.DataFrame:
    """Sentences of 5 to 60 made-up words, whose frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    letters = np.array([*"abcdefghijklmnopqrstuvwxyz"])
    words = np.array(["".join(random.choice(letters, size)) for size in random.integers(2, 10, vocabulary)], object)
    ends = np.cumsum(lengths := random.integers(5, 61, rows))
    codes = (random.zipf(1.3, ends[-1]) - 1) % vocabulary
    scores = np.add.reduceat(random.normal(size=vocabulary)[codes], ends - lengths) / 2
    texts = [f"{' '.join(sentence).capitalize()}." for sentence in np.split(words[codes], ends[:-1])]
    labels = scores - np.median(scores) + random.logistic(size=rows) > 0
    return polars.DataFrame({"text": texts, "label": labels.astype(int)})


def write_for_vowpal_wabbit(frame: polars.DataFrame, path: Path) -> None:
    cells = [polars.format(f"{name}={{}}", name) for name in frame.columns[1:]]
    lines = polars.concat_str(2 * polars.col("label") - 1, polars.lit("|"), *cells, separator=" ")
    frame.select(lines).write_csv(path, include_header=False, quote_style="never")


def train(folder: Path, results: list[dict], *options: object) -> float:
    return train_afresh(folder / "train", results, "--test", folder / "test", *options)


def vowpal_wabbit(folder: Path, labels: np.ndarray, losses: list[float], *options: object) -> float:
    model, scores = folder / "model.vw", folder / "scores"
    seconds = timed("-c", VOWPAL_WABBIT, "-d", folder / "train.vw", "-f", model, *options)[0]
    seconds += timed("-c", VOWPAL_WABBIT, "-d", folder / "test.vw", "-i", model, "-t", "-p", scores)[0]
    losses.append(float(np.logaddexp(0, (1 - 2 * labels) * np.loadtxt(scores)).mean()))
    return seconds


def spell(options: tuple[object, ...]) -> str:
    return f"`{' '.join(map(str, options))}`" if options else "defaults"


def compare_on_clicks(folder: Path) -> None:
    frame = wide_click_log(CLICKS + TEST_CLICKS)
    for name, part in (("train", frame[:CLICKS]), ("test", frame[CLICKS:])):
        part.write_csv(folder / name)
        write_for_vowpal_wabbit(part, folder / f"{name}.vw")
    distinct = sum(column.n_unique() for column in frame[:CLICKS].drop("label"))
    assert distinct >= 5_000_000, distinct
    labels, rows = frame["label"][CLICKS:].to_numpy(), []
    for options in ((), ("--l2", "auto"), ("--l2", 2e-5)):
        seconds = train(folder, results := list[dict](), "--label", "label", *options)
        peak = max(rank["peak_mb"] for rank in results[0]["ranks"]) * 2**20 / 1e6
        loss = results[0]["metrics"]["test"]["loss"]
        rows.append((f"LambdaML, {spell(options)}", f"{seconds:.0f}", f"{loss:.4f}", f"{peak:,.0f}"))
    for options in ((), ("-b", 22), ("-b", 22, "-l", 0.1)):
        seconds = vowpal_wabbit(folder, labels, losses := list[float](), *options)
        rows.append((f"Vowpal Wabbit, {spell(options)}", f"{seconds:.0f}", f"{losses[0]:.4f}", ""))
    header = (f"{distinct / 1e6:.1f}M distinct values", "seconds", "test loss", "a worker's peak, MB")
    publish("wide_clicks", table(header, rows))


def compare_on_text(folder: Path) -> None:
    frame, results, peer_aucs = reviews(220_000), list[dict](), list[float]()
    frame[:200_000].write_csv(folder / "train")
    frame[200_000:].write_csv(folder / "test")

    def peer() -> float:
        seconds, output = timed("-c", SCIKIT_LEARN, folder / "train", folder / "test")
        peer_aucs.append(float(output))
        return seconds

    ours, theirs = medians(REPEATS, lambda: train(folder, results), peer)
    assert results[0]["converged"] and results[0]["metrics"]["test"]["auc"] > peer_aucs[0] - 0.002
    publish_comparisons("text", [Comparison("200,000 sentences", ours, "scikit-learn", theirs, 2)])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        compare_on_clicks(Path(name))
        compare_on_text(Path(name))


if __name__ == "__main__":
    main()
