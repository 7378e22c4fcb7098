"""A trained model, and its file."""

import os
import sys
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lambdaml.data.columns import order_by_name
from lambdaml.data.dataset import Matrix
from lambdaml.data.files import Files
from lambdaml.data.source import Schema
from lambdaml.errors import InputError
from lambdaml.formats import MODEL_FORMAT, decode_versioned
from lambdaml.models import MODELS, tensor_file
from lambdaml.models.losses import softmax
from lambdaml.models.objective import Vector


class _Description(msgspec.Struct, kw_only=True):
    format: int = MODEL_FORMAT
    model: str
    l2: float
    l1: float
    schema: Schema


def count_outputs(schema: Schema) -> int:
    return len(schema.classes) if schema.classes and len(schema.classes) > 2 else 1


class Model:
    """A trained linear model. ``lambdaml.load`` makes one.

    ``weight`` has a row for each output and ``bias`` an entry, in the units of the raw features.
    ``classes`` holds the labels as the training data spelt them, or None for regression.
    """

    def __init__(self, kind: str, schema: Schema, weight: Vector, bias: Vector, *, l2: float, l1: float) -> None:
        self.weight = weight
        self.bias = bias
        self.classes = schema.classes
        self._description = _Description(model=kind, l2=l2, l1=l1, schema=schema)

    def predict(self, X: Any) -> NDArray[Any]:
        """A value or label for each row of an array or a SciPy sparse matrix. Numeric labels come as numbers."""
        scores = scores_of(self, self._check(X))
        if self.classes is None:
            return scores[:, 0]
        labels: NDArray[Any] = self._typed_classes()[best_classes(scores)]
        return labels

    def predict_proba(self, X: Any) -> Vector:
        """For a logistic model, each row's probability of each of ``classes``."""
        return probabilities_of(self, self._check(X))

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"<lambdaml.Model {kind_of(self)}, {self.weight.shape[1]} features{classes}>"

    def _check(self, X: Any) -> Matrix:
        """Features pass through float32, as in training."""
        names = schema_of(self).feature_names
        if names and any(isinstance(name, str) for name in getattr(X, "columns", ())):
            X = np.asarray(X)[:, order_by_name(X.columns, names)]
        is_sparse = "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(X)
        try:
            with np.errstate(over="ignore"):
                matrix = X.tocsr().astype(np.float32) if is_sparse else np.asarray(X, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"X must be a 2-D array of numbers: {error}") from None
        width = self.weight.shape[1]
        if matrix.ndim != 2 or (matrix.shape[1] != width and not (is_sparse and matrix.shape[1] < width)):
            raise InputError(f"X has shape {matrix.shape}, but the model needs (rows, {width}).")
        if not np.isfinite(matrix.data if is_sparse else matrix).all():
            raise InputError("X holds NaN or infinity. Fill in or remove those values.")
        if is_sparse:
            matrix.resize(matrix.shape[0], width)  # a LIBSVM reader cannot know of trailing zeros
        return matrix

    def _typed_classes(self) -> NDArray[Any]:
        classes, class_type = np.array(self.classes), schema_of(self).class_type
        if class_type != "number":
            return np.asarray(classes == "True") if class_type == "bool" else classes
        numbers = [int(text) if text.lstrip("+-").isdecimal() else float(text) for text in self.classes or ()]
        return np.array(numbers)


def kind_of(model: Model) -> str:
    return model._description.model


def schema_of(model: Model) -> Schema:
    return model._description.schema


def penalty_of(model: Model) -> float:
    l2, l1 = model._description.l2, model._description.l1
    return float(l2 / 2 * np.square(model.weight).sum() + l1 * np.abs(model.weight).sum())


def scores_of(model: Model, features: Matrix) -> Vector:
    scores: Vector = features @ model.weight.T + model.bias
    return scores


def best_classes(scores: Vector) -> NDArray[np.intp]:
    best: NDArray[np.intp] = (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
    return best


def probabilities_of(model: Model, features: Matrix) -> Vector:
    if kind_of(model) != "logistic":
        raise InputError(f"A {kind_of(model)} model has no probabilities. Train with --model logistic.")
    scores = scores_of(model, features)
    return softmax(np.hstack((np.zeros_like(scores), scores)) if scores.shape[1] == 1 else scores)[0]


def to_bytes(model: Model) -> bytes:
    return tensor_file.pack({"weight": model.weight, "bias": model.bias}, msgspec.json.encode(model._description))


def load(path: str | os.PathLike[str]) -> Model:
    """Open a model file, local or on S3."""
    with Files() as files:
        if (file := files.stat(os.fspath(path))) is None:
            raise InputError(f"There is no model file at {path}. Use the path that training printed.")
        data = files.read(file, 0, file.size)
    try:
        arrays, text = tensor_file.unpack(data)
        about = decode_versioned(text, _Description, MODEL_FORMAT, f"The model file {path}")
        outputs = count_outputs(about.schema)
        shapes = {name: array.shape for name, array in arrays.items()}
        if about.model not in MODELS or shapes != {
            "weight": (outputs, about.schema.features),
            "bias": (outputs,),
        }:
            raise ValueError("its arrays do not match its description")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not a LambdaML model: {error}. Use the file that training saved.") from None
    return Model(about.model, about.schema, arrays["weight"], arrays["bias"], l2=about.l2, l1=about.l1)
