"""An ONNX graph from a table's raw columns to linear scores. It repeats what ``features.encoding`` does.

A category's weights are looked up, so the graph never holds one-hot rows. It computes in float64, as we do.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from lambdaml._version import __version__
from lambdaml.algorithms.objective import Vector
from lambdaml.data.cells import missing_words, to_number
from lambdaml.data.source import Schema
from lambdaml.data.words import Words
from lambdaml.features.categories import MISSING, UNSEEN, Categories
from lambdaml.features.encoding import direct_places, first_features
from lambdaml.features.names import refuse_transforms
from lambdaml.features.numbers import Bins
from lambdaml.features.records import exposure_name, input_names
from lambdaml.features.transform import restore

_OPERATOR_SETS = {"": 17, "ai.onnx.ml": 2}  # what runtimes have had since 2022
_MATRIX = "X"


class Graph:
    def __init__(self, schema: Schema) -> None:
        refuse_transforms(schema, "ONNX", ("log", "bins", "rare"))
        self._schema, self._transforms = schema, [*map(restore, schema.transforms)]
        self._nodes, self._constants, self._inputs, self._outputs = (list[Any]() for _ in range(4))
        self._names: list[str] = []
        if schema.feature_names or schema.means or exposure_name(schema):
            self._names = [name or f"x{place}" for place, name in enumerate(input_names(schema))]
            for place, name in enumerate(self._names):
                self._input(name, TensorProto.STRING if place in schema.categories else TensorProto.DOUBLE, 1)
        else:
            self._input(_MATRIX, TensorProto.DOUBLE, schema.features)

    def scores(self, weight: Vector, bias: Vector) -> str:
        """The name of ``features @ weight.T + bias``, plus the logarithm of any exposure."""
        by_feature = weight.T.astype(np.float64)
        terms = self._terms(by_feature) if self._names else [self._node("MatMul", self._rounded(_MATRIX), by_feature)]
        if exposure := exposure_name(self._schema):
            terms.append(self._node("Log", self._input(exposure, TensorProto.DOUBLE, 1)))
        return self._node("Sum", *terms, bias.astype(np.float64))

    def predict_highest(self, scores: str, classes: NDArray[Any] | None = None) -> None:
        """The prediction is the class with the highest score, or without classes that score's position."""
        best = self._node("ArgMax", scores, axis=1, keepdims=0)
        if classes is None:
            self._output("prediction", best, TensorProto.INT64)
            return
        labels = classes if classes.dtype.kind in "bif" else classes.astype(str).astype(object)
        self._output("prediction", self._node("Gather", labels, best), helper.np_dtype_to_tensor_dtype(labels.dtype))

    def predict_value(self, scores: str, *, has_log_link: bool) -> None:
        values = self._node("Squeeze", scores, np.array([1]))
        self._output("prediction", self._node("Exp", values) if has_log_link else values, TensorProto.DOUBLE)

    def give_probabilities(self, scores: str) -> None:
        classes = len(self._schema.classes or ())
        self._output("probabilities", self._node("Softmax", scores, axis=1), TensorProto.DOUBLE, classes)

    def finish(self, notes: list[str]) -> bytes:
        graph = helper.make_graph(self._nodes, "lambdaml", self._inputs, self._outputs, self._constants)
        sets = [helper.make_opsetid(*each) for each in _OPERATOR_SETS.items()]
        model = helper.make_model_gen_version(
            graph, opset_imports=sets, producer_name="LambdaML", producer_version=__version__
        )
        if self._schema.classes:
            helper.set_model_props(model, {"classes": json.dumps(self._schema.classes)})
        notes.append(
            "Each column is an input of shape (rows, 1): float64 with NaN for a gap, or strings with '' for one."
            if self._names
            else f"The input {_MATRIX} is float64, of shape (rows, {self._schema.features})."
        )
        if self._schema.categories:
            notes.append("Strip the blanks around categories. The graph cannot, and takes such a value for a new one.")
        return bytes(model.SerializeToString())

    def _terms(self, by_feature: Vector) -> list[str]:
        schema, terms = self._schema, list[str]()
        direct = direct_places(schema, self._transforms)
        direct_firsts, firsts = first_features(schema, direct)
        first_of = dict(zip(direct.tolist(), direct_firsts.tolist(), strict=True))
        if numbers := [place for place in first_of if place not in schema.categories]:
            weights = by_feature[[first_of[place] for place in numbers]]
            terms.append(self._node("MatMul", self._filled(self._numbers(numbers), numbers), weights))
        if_unseen = {}
        for transform, first in zip(self._transforms, firsts, strict=True):
            place, weights = transform.places[0], by_feature[first : first + transform.width]
            if transform.pools_categories:
                if_unseen[place] = weights[0]
            elif isinstance(transform, Bins):
                terms.append(self._bins(place, transform.edges, weights))
            else:
                terms.append(self._node("MatMul", self._filled(self._logarithm(place), [place]), weights))
        for place, words in schema.categories.items():
            weights, zeros = by_feature[first_of[place] : first_of[place] + len(words)], np.zeros(by_feature.shape[1])
            terms.append(self._categories(place, np.vstack((weights, if_unseen.get(place, zeros), zeros))))
        return terms

    def _numbers(self, places: list[int]) -> str:
        values = self._node("Concat", *(self._names[place] for place in places), axis=1)
        for number in (to_number(word) for word in self._schema.missing or ()):
            if number is not None:
                values = self._node("Where", self._node("Equal", values, number), np.nan, values)
        return self._rounded(values)

    def _rounded(self, values: str) -> str:
        """As features were in training. That decides the bin of a value at its edge."""
        if self._schema.is_precise:
            return values
        return self._node("Cast", self._node("Cast", values, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)

    def _filled(self, values: str, places: list[int]) -> str:
        if not self._schema.means:
            return values
        return self._node("Where", self._node("IsNaN", values), np.array(self._schema.means)[places], values)

    def _logarithm(self, place: int) -> str:
        values = self._numbers([place])
        size = self._node("Log", self._node("Add", self._node("Abs", values), 1.0))
        return self._rounded(self._node("Mul", self._node("Sign", values), size))

    def _bins(self, place: int, edges: list[float], weights: Vector) -> str:
        """Each edge that a value has reached adds the step to the next bin's weights. A gap reaches none."""
        reached = self._node("GreaterOrEqual", self._numbers([place]), np.array([-np.inf, *edges]))
        steps = np.diff(weights, axis=0, prepend=0)
        return self._node("MatMul", self._node("Cast", reached, to=TensorProto.DOUBLE), steps)

    def _categories(self, place: int, weights: Vector) -> str:
        """The last two rows of ``weights`` are for UNSEEN and MISSING, which index them from the end."""
        assert (UNSEEN, MISSING) == (-2, -1)
        words = self._schema.categories[place]
        others = [f"{word}.0" for word in words if word.removeprefix("-").isdecimal()]  # as pandas has them beside gaps
        others += ["true", "false", "TRUE", "FALSE", "True", "False", *sorted(missing_words(self._schema.missing))]
        keys = [*dict.fromkeys([*words, *others])]
        codes = Categories(self._schema, place).find(Words.of(keys)).tolist()
        cells = self._node("Squeeze", self._names[place], np.array([1]))
        settings = {"keys_strings": keys, "values_int64s": codes, "default_int64": UNSEEN}
        return self._node("Gather", weights, self._node("LabelEncoder", cells, domain="ai.onnx.ml", **settings))

    def _input(self, name: str, kind: int, width: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, ["rows", width]))
        return name

    def _output(self, name: str, value: str, kind: int, *widths: int) -> None:
        while any(name == each.name for each in self._inputs):
            name += "_"
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, ["rows", *widths]))

    def _node(self, operator: str, *inputs: Any, **settings: Any) -> str:
        """Add it, and give the name of its result. An input that is no name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(operator, names, [name := f"lambdaml/{len(self._nodes)}"], **settings))
        return name

    def _constant(self, value: Any) -> str:
        name = f"lambdaml/constant/{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
