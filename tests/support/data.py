"""Generated and bundled data, and independent solutions to compare with."""

from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.special
from sklearn import datasets, linear_model


def classification(rows=600, features=8, classes=2, seed=0):
    """Unscaled, overlapping classes, with values that float32 holds exactly."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    y = (X @ random.normal(size=(features, classes)) + random.gumbel(size=(rows, classes))).argmax(axis=1)
    X = X * np.logspace(-1, 1, features) + np.arange(features)
    return np.round(X * 256) / 256, y


def regression(rows=400, features=6, seed=0):
    X, _ = classification(rows, features, seed=seed)
    random = np.random.default_rng(seed + 1)
    return X, np.round(X @ random.normal(size=features) + 50 + random.normal(size=rows), 3)


def bundled(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return X.astype(np.float32).astype(np.float64), y


def write_libsvm(path, X, y):
    datasets.dump_svmlight_file(X, y, str(path), zero_based=False)
    return Path(path)


def write_csv(path, X, y, header=True, delimiter=","):
    lines = [delimiter.join([*(f"f{column}" for column in range(X.shape[1])), "label"])] * header
    lines += [delimiter.join(map(str, [*row, label])) for row, label in zip(X.tolist(), y.tolist(), strict=True)]
    Path(path).write_text("\n".join(lines) + "\n")
    return Path(path)


def objective(kind, X, y, weight, bias, l2=None, l1=0.0):
    scores = X @ weight.T + bias
    codes = np.unique(y, return_inverse=True)[1]
    if kind == "linear":
        loss = np.mean((scores[:, 0] - y) ** 2) / 2
    elif kind == "svm":
        signs = np.where(codes[:, None] == ([1] if len(bias) == 1 else np.arange(len(bias))), 1, -1)
        loss = (np.maximum(0, 1 - signs * scores) ** 2).sum(axis=1).mean()
    else:
        scores = np.hstack([0 * scores, scores]) if len(bias) == 1 else scores
        loss = -scipy.special.log_softmax(scores, axis=1)[np.arange(len(y)), codes].mean()
    l2 = (0 if l1 else 1 / len(y)) if l2 is None else l2
    return loss + l2 / 2 * (weight**2).sum() + l1 * np.abs(weight).sum()


def optimum(kind, X, y, l1=0.0):
    """The least objective, by scikit-learn where it has this very objective and else by SciPy."""
    if kind == "linear":
        solver = linear_model.Lasso(l1, tol=1e-12, max_iter=10**6) if l1 else linear_model.Ridge(1.0)
    elif kind == "logistic" and not l1:
        solver = linear_model.LogisticRegression(C=1, solver="newton-cholesky", tol=1e-10, max_iter=1000)
    else:
        return _scipy_optimum(kind, X, y, l1)
    solver.fit(X, y)
    return objective(kind, X, y, np.atleast_2d(solver.coef_), np.atleast_1d(solver.intercept_), l1=l1)


def _scipy_optimum(kind, X, y, l1):
    """L-BFGS-B on the weights' positive and negative parts, with gradients from torch."""
    import torch

    codes = torch.tensor(np.unique(y, return_inverse=True)[1])
    outputs = 1 if codes.max() == 1 else int(codes.max()) + 1
    scale = torch.tensor(np.maximum(X.std(axis=0), 0.05))
    rows, size = torch.tensor(X - X.mean(axis=0)), outputs * X.shape[1]

    def value_and_gradient(values):
        x = torch.tensor(values, requires_grad=True)
        plus, minus = x[: 2 * size].reshape(2, outputs, -1) / scale
        scores = rows @ (plus - minus).T + x[2 * size :]
        if kind == "svm":
            signs = 2.0 * torch.nn.functional.one_hot(codes)[:, -outputs:] - 1
            loss = torch.relu(1 - signs * scores).square().sum(1).mean()
        else:
            loss = torch.nn.functional.cross_entropy(
                torch.hstack([0 * scores, scores]) if outputs == 1 else scores, codes
            )
        total = loss + (l1 * (plus + minus).sum() if l1 else (plus - minus).square().sum() / (2 * len(y)))
        total.backward()
        return total.item(), x.grad.numpy()

    bounds = [(0, None)] * (2 * size) + [(None, None)] * outputs
    settings = {"maxiter": 20000, "maxfun": 40000, "ftol": 1e-15, "gtol": 1e-10, "maxcor": 30}
    start = np.zeros(len(bounds))
    return scipy.optimize.minimize(value_and_gradient, start, jac=True, bounds=bounds, options=settings).fun
