"""From a DATA argument to a Source, reading only listings and samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from lambdaml.data import columns, packing, sniff
from lambdaml.data.columns import Sample
from lambdaml.data.files import Files
from lambdaml.data.source import Columns, DataFile, LabelKind, Schema, Source
from lambdaml.errors import InputError

FORMATS = ("libsvm", "csv", "tsv", "npy")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a data set. With a ``schema`` it is matched to a model; without, it defines one."""

    labels: LabelKind
    format: str | None = None
    label: str | None = None
    label_file: str | None = None
    drop: Sequence[str] = ()
    schema: Schema | None = None

    def lay_out(self, sample: Sample, labels: LabelKind) -> tuple[Columns, list[str]]:
        if self.schema is None:
            return columns.for_training(sample, labels, self.label, self.drop)
        return columns.for_schema(sample, self.schema, labels, self.label)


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
    return describe_found(files, source, reading, labels)


def describe_found(files: Files, source: Source, reading: Reading, labels: list[DataFile] | None) -> Source:
    """Fill in the format of a source whose files are known."""
    if reading.format not in (None, *FORMATS):
        raise InputError(f"Unknown format {reading.format!r}. Choose from {', '.join(FORMATS)}.")
    if not (filled := [file for file in source.files if file.size]):
        raise InputError(f"{source.name} is empty. Name a file with rows in it.")
    if reading.format == "npy" or packing.kind_of(files, filled[0]) in packing.ARRAYS:
        from lambdaml.data.array_files import describe_arrays  # imports NumPy, which text does not need yet

        return describe_arrays(files, source, reading, labels)
    head = sniff.read_head(files, filled[0])
    if labels:
        raise InputError(f"--label-file goes with .npy features, but {source.name} is text. Use --label.")
    if not (lines := sniff.whole_lines(head, first=True, last=len(head) == filled[0].size)):
        raise InputError(f"{filled[0].url} has no rows near its start. Name a file with rows in it.")
    source = replace(source, newline=sniff.newline_of(head))
    if reading.format == "libsvm" or (reading.format is None and sniff.looks_like_libsvm(lines)):
        if reading.schema is None and (reading.label is not None or reading.drop):
            raise InputError(f"--label and --drop choose columns of a table, but {source.name} is LIBSVM.")
        return source
    delimiter = "\t" if reading.format == "tsv" else sniff.find_delimiter(filled[0].url, lines)
    lines += sniff.later_lines(files, filled)
    if trailing := sniff.has_trailing_delimiter(lines, delimiter):
        lines = [line.removesuffix(delimiter) for line in lines]
    sample, decimal_comma = sniff.sample_table(filled[0].url, lines, delimiter)
    if not sample.rows and len(filled) == 1:
        raise InputError(f"{source.name} has a header and no rows. Name a file with rows in it.")
    layout, notes = reading.lay_out(sample, reading.labels)
    return replace(
        source,
        format="csv",
        delimiter=delimiter,
        decimal_comma=decimal_comma,
        trailing_delimiter=trailing,
        columns=layout,
        width=len(layout.features),
        notes=notes + [f"Commas in the numbers of {source.name} are read as decimal points."] * decimal_comma,
    )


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
    )
