"""A handler of your own on LambdaML's primitives: least squares over rows that never leave their worker.

Run this file to try it on four local processes.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import lambdaml

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])


def handler(event, context):
    random = np.random.default_rng(event["rank"])
    X = random.normal(size=(1000, 3))
    y = X @ TRUE_WEIGHTS + random.normal(scale=0.01, size=1000)

    with lambdaml.connect(event["channel"], job=event["job"], rank=event["rank"], workers=event["workers"]) as group:
        sums = group.all_reduce(X.T @ np.column_stack([X, y]))

    weights = np.linalg.solve(sums[:, :-1], sums[:, -1])
    return {"weights": weights.tolist()}  # Lambda can return only plain JSON types


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as channel, ProcessPoolExecutor(4) as pool:
        events = [{"channel": channel, "job": "example", "rank": rank, "workers": 4} for rank in range(4)]
        for result in pool.map(handler, events, [None] * 4):
            print(result)
