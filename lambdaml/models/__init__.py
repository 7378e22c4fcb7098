"""Loss and gradient on a flat vector, and the model file."""

from typing import Literal

from lambdaml.data.source import LabelKind

LINEAR_MODELS = ("logistic", "svm", "linear")
NETWORKS = ("mlp", "cnn")
MODELS = (*LINEAR_MODELS, "kmeans", *NETWORKS)

Family = Literal["linear", "kmeans", "network"]


def family_of(model: str) -> Family:
    """What is not built in is a user's network."""
    return "linear" if model in LINEAR_MODELS else "kmeans" if model == "kmeans" else "network"


def labels_of(model: str, task: str | None) -> LabelKind:
    return "none" if model == "kmeans" else "numbers" if model == "linear" or task == "regression" else "classes"
