"""A new algorithm on the public Group: lambdaml run sign_sgd.py --workers 4

Workers vote on the sign of each coordinate's gradient, so a message has one byte a weight.
Bernstein et al., "signSGD with majority vote is communication efficient and fault tolerant", 2019.
"""

import numpy as np

import lambdaml

with lambdaml.connect() as group:
    truth = np.random.default_rng(0).normal(size=20)
    X = np.random.default_rng([1, group.rank]).normal(size=(2000, 20))
    y = X @ truth > 0

    weights = np.zeros(20)
    for step in range(100):
        gradient = X.T @ (1 / (1 + np.exp(-X @ weights)) - y)
        votes = group.all_reduce(np.sign(gradient).astype(np.int8))  # which holds up to 127 workers' votes
        weights -= 0.3 / np.sqrt(1 + step) * np.sign(votes)

    accuracy = group.all_reduce(np.mean((X @ weights > 0) == y), op="mean")
    if group.rank == 0:
        print(f"accuracy {accuracy:.3f}")
