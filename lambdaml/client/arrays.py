"""Arrays from Python as a job's data: they go to the store as .npy files, which workers read like any other."""

import dataclasses
import hashlib
import io
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from lambdaml.data.array_files import check_part
from lambdaml.data.columns import order_by_name
from lambdaml.data.describe import Reading, describe_found
from lambdaml.data.files import Files
from lambdaml.data.npy import read_header
from lambdaml.data.source import ArrayPart, Schema, Source
from lambdaml.errors import InputError
from lambdaml.stores import DurableStore


class Arrays:
    def __init__(self, pair: Any, *, labelled: bool) -> None:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair or (hasattr(pair, "shape") and not labelled)):
            raise InputError(f"Data must be a path or a pair (X, y), not {type(pair).__name__}.")
        X, y = pair if is_pair else (pair, None)
        names = list(getattr(X, "columns", ()))
        self._names = names if names and all(isinstance(name, str) for name in names) else None
        if hasattr(X, "tocsr"):
            X = X.tocsr(copy=True)
            X.sum_duplicates()
            self._arrays = {"values": _numbers(X.data), "indices": X.indices, "indptr": X.indptr}
        else:
            X = _numbers(X)
            self._arrays = {"values": X}
        labels = self._arrays["labels"] = _labels(y) if labelled else np.zeros(X.shape[:1], np.uint8)
        if X.ndim < 2 or 0 in X.shape or labels.shape not in ((X.shape[0],), (X.shape[0], 1)):
            raise InputError(f"X must be (rows, features) and y (rows,), but they are {X.shape} and {labels.shape}.")
        self._width = int(X.shape[1])

    def identity(self) -> str:
        """Stands for the arrays among the job's options."""
        digest = hashlib.sha256(repr((self._width, self._names)).encode())
        for array in self._arrays.values():
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return f"arrays:{digest.hexdigest()[:32]}"

    def save(self, store: DurableStore, folder: str, files: Files, reading: Reading) -> Source:
        saved = {}
        if self._names and reading.schema and reading.schema.feature_names:
            order = order_by_name(self._names, reading.schema.feature_names)
            self._arrays["values"] = self._arrays["values"][:, order]
            reading = dataclasses.replace(reading, schema=Schema(features=len(order)))
        for name, array in self._arrays.items():
            buffer = io.BytesIO()
            np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
            store.put(f"{folder}{name}.npy", buffer.getvalue())
            saved[name] = files.find(store.url_of(f"{folder}{name}.npy"))[0]
        source = Source(name=saved["values"].url, format="npy", files=[saved["values"]])
        part = ArrayPart(**{name: read_header(files, file) for name, file in saved.items()})
        if part.indptr is not None:
            check_part(part, part, reading.labels)
            return replace(source, arrays=[part], width=self._width)
        source = describe_found(files, source, reading, [saved["labels"]])
        if self._names and reading.schema is None and source.columns:
            return replace(source, columns=replace(source.columns, header=self._names))
        return source


def _numbers(values: Any) -> NDArray[Any]:
    try:
        with np.errstate(over="ignore"):
            is_bytes = str(getattr(values, "dtype", "")).endswith("uint8")
            return np.asarray(np.asarray(values), np.uint8 if is_bytes else np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be an array of numbers: {error}") from None


def _labels(y: Any) -> NDArray[Any]:
    labels = np.asarray(y)
    if labels.dtype.kind != "O":
        return labels
    values = labels.ravel().tolist()
    if any(value is None or value != value for value in values):
        raise InputError("y has missing labels. Remove those rows.")
    typed = np.array(values).reshape(labels.shape)
    return typed.astype(str) if typed.dtype.kind == "O" else typed
