"""NumPy's .npy files, read by ranges of rows. Pickled objects are refused, never loaded."""

import io
import math
import re
from tokenize import TokenError
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from lambdaml.data.block import Block, Labels, RowFault
from lambdaml.data.cells import FLOAT32_MAX, to_text
from lambdaml.data.columns import Sample
from lambdaml.data.describe import Reading
from lambdaml.data.files import Files
from lambdaml.data.source import ArrayPart, Columns, DataFile, LabelKind, Npy, Source
from lambdaml.errors import InputError

_SIBLINGS = ((r"features", "labels"), (r"(?<![A-Za-z])[Xx](?![A-Za-z])", "y"))


def read_header(files: Files, file: DataFile) -> Npy:
    stream = io.BytesIO(files.read(file, 0, 16 << 10))
    try:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise InputError(f"{file.url} is not a .npy file. Write it with numpy.save.") from None
    if dtype.kind not in "biufUS":
        raise InputError(
            f"{file.url} holds {'pickled objects' if dtype.hasobject else dtype}, which LambdaML does not load. "
            "Save it with a numeric or string dtype."
        )
    if min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize != file.size:
        raise InputError(f"{file.url} is not as long as its header says. It is cut off or damaged; copy it again.")
    return Npy(file, stream.tell(), dtype.str, shape, fortran_order)


def read_rows(files: Files, array: Npy, start: int, stop: int) -> NDArray[Any]:
    dtype, width = np.dtype(array.dtype), math.prod(array.shape[1:])

    def read(first: int, count: int) -> NDArray[Any]:
        begin = array.offset + first * dtype.itemsize
        return np.frombuffer(files.read(array.file, begin, begin + count * dtype.itemsize), dtype)

    if array.fortran_order:
        return np.stack([read(column * array.shape[0] + start, stop - start) for column in range(width)], axis=1)
    return read(start * width, (stop - start) * width).reshape(stop - start, width)


def _find_sibling(files: Files, file: DataFile) -> DataFile | None:
    folder, slash, name = file.url.rpartition("/")
    for pattern, replacement in _SIBLINGS:
        if (other := re.sub(pattern, replacement, name)) != name and (found := files.stat(folder + slash + other)):
            return found
    return None


def describe_arrays(files: Files, source: Source, reading: Reading, labels: list[DataFile] | None) -> Source:
    found, notes = source.files, []
    if labels is None and reading.label is None:
        siblings = {file: sibling for file in found if (sibling := _find_sibling(files, file))}
        if siblings and set(found) <= {*siblings, *siblings.values()}:
            found, labels = list(siblings), list(siblings.values())
            notes.append(f"The labels come from {labels[0].url}{' and its like' if len(labels) > 1 else ''}.")
    elif labels:
        found = [file for file in found if file not in labels]
    if labels is not None and len(labels) != len(found):
        raise InputError(f"There are {len(found)} feature files and {len(labels)} label files. Give one for each.")
    parts = [
        ArrayPart(values=read_header(files, file), labels=read_header(files, labels[at]) if labels else None)
        for at, file in enumerate(found)
    ]
    for part in parts:
        check_part(part, parts[0], reading.labels)
    if labels is None and reading.label is None and reading.labels != "none" and reading.schema is None:
        raise InputError(f"{source.name} has no labels. Name their file with --label-file, or a column with --label.")
    sample = Sample(source.name, parts[0].values.shape[1], None, [])
    layout, more_notes = _lay_out(sample, reading, labelled=labels is not None)
    return replace(
        source,
        format="npy",
        files=found,
        arrays=parts,
        columns=layout,
        width=len(layout.features),
        notes=notes + more_notes,
    )


def _lay_out(sample: Sample, reading: Reading, *, labelled: bool) -> tuple[Columns, list[str]]:
    schema = reading.schema
    if schema is None:
        return reading.lay_out(sample, "none")
    in_a_column = not labelled and (reading.label is not None or (schema.columns and schema.columns.label is not None))
    if in_a_column or (schema.columns and schema.columns.label is None):
        if not (labelled or in_a_column or reading.labels == "none"):
            raise InputError(f"{sample.name} has no labels. Name their file with --label-file or --test-label-file.")
        return reading.lay_out(sample, reading.labels if in_a_column else "none")
    # The model came from text, or from a table with its label inside: these columns are just the features.
    plain = Columns(count=schema.features, label=None, features=list(range(schema.features)))
    return _lay_out(sample, Reading(labels=reading.labels, schema=replace(schema, columns=plain)), labelled=labelled)


def check_part(part: ArrayPart, first: ArrayPart, kind: LabelKind) -> None:
    values, labels = part.values, part.labels
    if part.indptr is None:
        if len(values.shape) != 2 or 0 in values.shape[1:] or np.dtype(values.dtype).kind in "US":
            raise InputError(f"{values.file.url} has shape {values.shape}. Features must be a 2-D array of numbers.")
        if values.shape[1] != first.values.shape[1]:
            raise InputError(
                f"{values.file.url} has {values.shape[1]} columns, but {first.values.file.url} has "
                f"{first.values.shape[1]}. Give every part the same columns."
            )
    if labels and labels.shape not in ((part.rows,), (part.rows, 1)):
        raise InputError(
            f"{labels.file.url} has shape {labels.shape}, but {values.file.url} has {part.rows} rows. "
            "Give one label for each row."
        )
    if labels and kind == "numbers" and np.dtype(labels.dtype).kind in "US":
        raise InputError(f"{labels.file.url} holds text, and regression needs numbers. Use --model logistic.")


def read_block(files: Files, source: Source, part: ArrayPart, start: int, stop: int, kind: LabelKind) -> Block:
    raw_labels = read_rows(files, part.labels, start, stop)[:, 0] if part.labels and kind != "none" else None
    if part.indptr and part.indices:
        ends = read_rows(files, part.indptr, start, stop + 1)[:, 0]
        values, indices = (read_rows(files, a, int(ends[0]), int(ends[-1]))[:, 0] for a in (part.values, part.indices))
        if (bad := _first_bad(values)) is not None:
            raise _not_finite(int(np.searchsorted(ends - ends[0], bad, "right")) - 1, f"column {indices[bad]}")
        return Block.sparse(values, indices, np.diff(ends), _labels(raw_labels, kind))
    assert source.columns is not None
    matrix = read_rows(files, part.values, start, stop)
    if source.columns.label is not None and kind != "none":
        raw_labels = matrix[:, source.columns.label]
    if source.columns.features != list(range(matrix.shape[1])):
        matrix = matrix[:, source.columns.features]
    if (bad := _first_bad(matrix)) is not None:
        row, column = divmod(bad, matrix.shape[1])
        raise _not_finite(row, f"column {source.columns.features[column]}")
    return Block.dense(matrix, _labels(raw_labels, kind))


def _first_bad(values: NDArray[Any]) -> int | None:
    if values.dtype.kind != "f" or (fine := np.abs(values) <= np.float64(FLOAT32_MAX)).all():
        return None
    return int(np.argmin(fine))


def _not_finite(row: int, place: str) -> RowFault:
    return RowFault(row, f"{place} is NaN, infinite or too large for float32. Correct or remove the row")


def _labels(raw: NDArray[Any] | None, kind: LabelKind) -> Labels | None:
    if raw is None:
        return None
    if (bad := _first_bad(raw)) is not None:
        raise _not_finite(bad, "the label")
    if kind == "numbers":
        return Labels(raw.astype(np.float64))
    distinct, codes = np.unique(raw, return_inverse=True)
    return Labels(codes.astype(np.int32), [_spell(value) for value in distinct.tolist()])


def _spell(label: object) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return to_text(label) if isinstance(label, bytes) else str(label)
