"""Loading one worker's shard, and agreeing with the others on what it means."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from lambdaml.data import vocabulary
from lambdaml.data.classes import LabelCoder, list_classes
from lambdaml.data.dataset import Dataset, DatasetBuilder
from lambdaml.data.describe import outline
from lambdaml.data.encoding import Encoder, fill_gaps
from lambdaml.data.files import Files
from lambdaml.data.records import align
from lambdaml.data.source import LabelKind, Schema, Source
from lambdaml.data.stripes import Piece, deal
from lambdaml.data.survey import Holding, Survey, is_cut_in_a_cell, merge, read_own
from lambdaml.errors import InputError
from lambdaml.sync.group import Group, gather_bytes

# Below this many cells in all, dense is faster than CSR at any density, and spares importing SciPy.
_ALWAYS_DENSE_CELLS = 1 << 23


@dataclass(frozen=True)
class Shard:
    schema: Schema
    parts: dict[str, Dataset]  # "train", and perhaps "validation" and "test"
    notes: list[str]
    warnings: list[str]


def load_shard(
    files: Files,
    group: Group,
    train: Source,
    test: Source | None,
    labels: LabelKind,
    validation: float = 0.0,
    seed: int = 0,
) -> Shard:
    """Read this rank's stripes. Clean data takes one collective. Every rank raises the same error, if any."""
    sources = [train, test] if test else [train]
    holdings, wholes = zip(*_read_together(files, group, sources, labels), strict=True)
    for source, whole in zip(sources, wholes, strict=True):
        if not count_rows(whole):
            raise InputError(f"{source.name} has no rows{' with a label' * bool(whole.unlabelled)}. Check the file.")
    schema = agree(train, wholes[0], labels)
    parts = assemble(holdings[0], wholes[0], train, schema, validation, seed)
    notes = [note for pair in zip(sources, wholes, strict=True) for note in _notes_on_rows(*pair, labels)]
    if test:
        notes += check_indices(test, wholes[1].low, wholes[1].high, schema)
        notes += vocabulary.note_unseen(test.name, wholes[1].words, schema)
        parts["test"] = assemble(holdings[1], wholes[1], test, schema, 0.0, seed)["train"]
    if any(whole.gaps for whole in wholes):
        schema = fill_gaps(schema, parts, group)
    warnings = vocabulary.warnings(schema, count_rows(wholes[0]))
    return Shard(schema, parts, [*vocabulary.notes(schema), *notes], warnings)


def _read_together(
    files: Files, group: Group, sources: list[Source], labels: LabelKind
) -> Iterator[tuple[Holding, Survey]]:
    def read(sources: list[Source], pieces: list[list[Piece]]) -> list[tuple[Holding, list[Survey]]]:
        own = ([piece for piece in dealt if piece.rank == group.rank] for dealt in pieces)
        holdings = [read_own(files, *pair, labels) for pair in zip(sources, own, strict=True)]
        messages = gather_bytes(group, msgspec.json.encode([holding.survey for holding in holdings]))
        by_rank = [msgspec.json.decode(message, type=list[Survey]) for message in messages]
        return [(holding, [surveys[at] for surveys in by_rank]) for at, holding in enumerate(holdings)]

    dealt = [deal(source, group.workers) for source in sources]
    for source, pieces, (holding, surveys) in zip(sources, dealt, read(sources, dealt), strict=True):
        if is_cut_in_a_cell(surveys):
            holding.blocks.clear()
            pieces = _align_on_rank_0(files, group, source, pieces)
            ((holding, surveys),) = read([source], [pieces])
        yield holding, merge(source, pieces, surveys)


def _align_on_rank_0(files: Files, group: Group, source: Source, pieces: list[Piece]) -> list[Piece]:
    answer: list[Piece] | str = ""
    try:
        answer = align(files, source, pieces) if group.rank == 0 else ""
    except InputError as error:
        answer = str(error)
    answer = msgspec.json.decode(gather_bytes(group, msgspec.json.encode(answer))[0], type=list[Piece] | str)
    if isinstance(answer, str):
        raise InputError(answer)
    return answer


def _notes_on_rows(source: Source, whole: Survey, labels: LabelKind) -> list[str]:
    filled = [f"{whole.gaps:,} missing numbers of {source.name} get the training mean."] * bool(whole.gaps)
    return note_dropped(source.name, whole.unlabelled, labels) + filled


def note_dropped(name: str, rows: int, labels: LabelKind) -> list[str]:
    lack = "only empty cells" if labels == "none" else "no label"
    return [f"{rows:,} rows of {name} have {lack}, and are dropped."] * bool(rows)


def base_of(source: Source, schema: Schema) -> int:
    """The index, in this source's blocks, of the model's column 0."""
    return schema.index_base if source.format == "libsvm" else 0


def check_indices(source: Source, low: int | None, high: int, schema: Schema) -> list[str]:
    """Notes on held-out or new rows that do not have the model's width."""
    if source.format == "csv":
        return []  # its columns were matched before it was read
    base = base_of(source, schema)
    if low is not None and low < base:
        raise InputError(
            f"{source.name} has a feature with index 0, but the training data counted from 1. Number both alike."
        )
    if high < base + schema.features:
        return []
    return [f"{source.name} has features up to index {high}; those beyond the model's {schema.features} are ignored."]


def count_rows(survey: Survey) -> int:
    return sum(rows for rows, _ in survey.counts.values())


def agree(source: Source, whole: Survey, labels: LabelKind) -> Schema:
    base = 0 if source.format == "libsvm" and whole.low == 0 else 1
    schema = outline(source) or Schema(features=source.width or 0, index_base=base)
    found = whole.high + 1 - base_of(source, schema)
    if source.width is not None and found > source.width:
        raise InputError(f"{source.name} has {found} features, but 'num_features' is {source.width}. Raise it.")
    schema = vocabulary.adopt(replace(schema, features=max(found, source.width or 0)), source, whole.words)
    if schema.features <= 0:
        raise InputError(f"{source.name} has labels but no features. Check --format.")
    if labels != "classes":
        return schema
    classes, class_type = list_classes(source, list(whole.spellings), count_rows(whole))
    return replace(schema, classes=classes, class_type=class_type)


def held_out(first_row: int, rows: int, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which rows validate: by SplitMix64 of the seed and the row's number, whoever holds the row."""
    mixed = np.arange(first_row + 1, first_row + 1 + rows, dtype=np.uint64)
    mixed += np.uint64(seed * 0xD1342543DE82EF95 % 2**64)
    mixed *= 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> shift
        mixed *= factor
    return mixed < np.uint64(fraction * 2**64)


def assemble(
    holding: Holding, whole: Survey, source: Source, schema: Schema, validation: float, seed: int
) -> dict[str, Dataset]:
    cells = count_rows(whole) * schema.features
    is_dense = source.is_bytes or cells <= _ALWAYS_DENSE_CELLS or cells <= 3 * whole.nonzeros
    first_rows = dict(
        zip(whole.counts, accumulate((rows for rows, _ in whole.counts.values()), initial=0), strict=False)
    )
    masks = [
        held_out(first_rows[number] + offset, block.rows, validation, seed) if validation else None
        for number, offset, block in holding.blocks
    ]
    held = sum(int(mask.sum()) for mask in masks if mask is not None)
    sizes = {"train": count_rows(holding.survey) - held} | ({"validation": held} if validation else {})
    coder, encode = LabelCoder(schema), Encoder(schema)
    nonzeros = None if is_dense else holding.survey.nonzeros
    value_type = np.uint8 if source.is_bytes else np.float32
    builders = {
        name: DatasetBuilder(rows, nonzeros, base_of(source, schema), schema.features, value_type, coder.dtype)
        for name, rows in sizes.items()
    }
    for mask in masks:
        block = encode(holding.blocks.popleft()[2])
        targets = coder(block)
        builders["train"].add(block, targets, None if mask is None else ~mask)
        if mask is not None:
            builders["validation"].add(block, targets, mask)
    return {name: builder.build() for name, builder in builders.items()}
