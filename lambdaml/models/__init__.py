"""Loss and gradient on a flat vector, and the model file."""

from lambdaml.data.source import LabelKind

# Each built-in model, and the labels that it learns.
MODELS: dict[str, LabelKind] = {"logistic": "classes", "svm": "classes", "linear": "numbers"}
