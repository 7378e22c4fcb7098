"""From a DATA argument to a Source, reading only listings and samples."""

import math

from lambdaml.data import packing
from lambdaml.data.columns import Reading
from lambdaml.data.files import Files
from lambdaml.data.source import DataFile, Schema, Source
from lambdaml.data.text_files import describe_text
from lambdaml.errors import InputError

FORMATS = ("libsvm", "csv", "tsv", "npy")


def find_files(files: Files, location: str, workers: int | None) -> list[DataFile]:
    """With ``{rank}`` in the location, one file for each worker."""
    if "{rank}" not in location:
        return files.find(location)
    if workers is None:
        raise InputError(f"{location} holds {{rank}}, so it needs the number of workers. Give --workers.")
    found = []
    for rank in range(workers):
        url = location.replace("{rank}", str(rank))
        if (file := files.stat(url)) is None:
            raise InputError(f"No file at {url}. With {{rank}} in the path, each of the {workers} workers needs one.")
        found.append(file)
    return found


def describe(files: Files, location: str, reading: Reading, workers: int | None = None) -> Source:
    found = find_files(files, location, workers)
    source = Source(name=location, format="libsvm", files=found, pinned="{rank}" in location)
    labels = find_files(files, reading.label_file, workers) if reading.label_file else None
    source = describe_found(files, source, reading, labels)
    if reading.schema and reading.schema.categories and source.format != "csv":
        raise InputError(f"The model has text columns, so it needs a table, which {location} is not. Save it as CSV.")
    return source


def describe_found(files: Files, source: Source, reading: Reading, labels: list[DataFile] | None) -> Source:
    """Fill in the format of a source whose files are known."""
    if reading.format not in (None, *FORMATS):
        raise InputError(f"Unknown format {reading.format!r}. Choose from {', '.join(FORMATS)}.")
    if not (filled := [file for file in source.files if file.size]):
        raise InputError(f"{source.name} is empty. Name a file with rows in it.")
    if reading.format == "npy" or packing.kind_of(files, filled[0]) in packing.ARRAYS:
        from lambdaml.data.array_files import describe_arrays  # imports NumPy, which text does not need yet

        return describe_arrays(files, source, reading, labels)
    if labels:
        raise InputError(f"--label-file goes with .npy features, but {source.name} is text. Use --label.")
    return describe_text(files, source, reading)


def outline(source: Source) -> Schema | None:
    """As much of the schema as is known before parsing: all that held-out tables need to be matched."""
    layout = source.columns
    if source.arrays and len(shape := source.arrays[0].values.shape[1:]) > 1:
        return Schema(features=math.prod(shape), shape=shape, pixels=source.is_bytes)
    if layout is None:
        return None
    names = layout.header
    return Schema(
        features=len(layout.features),
        feature_names=[names[column] for column in layout.features] if names else None,
        label_name=names[layout.label] if names and layout.label is not None else None,
        columns=layout,
        # Each stands for its column's words, which are not known yet.
        categories={place: [""] for place, column in enumerate(layout.features) if column in layout.text},
    )
