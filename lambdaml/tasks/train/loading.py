"""Loading one worker's shard, and agreeing with the others on what it means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from lambdaml.data.dataset import Dataset
from lambdaml.data.describe import check_needs_no_table, outline
from lambdaml.data.files import Files
from lambdaml.data.holding import Holding
from lambdaml.data.pieces import deal
from lambdaml.data.precision import is_damaged, warn_of_rounding
from lambdaml.data.reader import base_of, check_indices, has_no_rows, note_dropped
from lambdaml.data.source import LabelKind, Schema, Source
from lambdaml.data.streams import warn_of_encoding
from lambdaml.data.survey import Survey, merge, revise
from lambdaml.errors import InputError
from lambdaml.features import vocabulary
from lambdaml.features.batch import Remarks
from lambdaml.features.classes import LabelCoder, list_classes
from lambdaml.features.encoding import Encoder, fill_gaps, note_filled, report
from lambdaml.features.names import list_columns
from lambdaml.features.outcome import ColumnUse, Fit, NotText
from lambdaml.features.transform import restore
from lambdaml.sync.group import Group, reduce_bytes
from lambdaml.tasks.train.assembling import assemble, batches_of
from lambdaml.tasks.train.limits import Limits

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    schema: Schema
    parts: dict[str, Dataset]  # "train", and perhaps "validation" and "test"
    notes: list[str]
    warnings: list[str]
    columns: list[ColumnUse]  # of a table


def load_shard(
    files: Files,
    group: Group,
    train: Source,
    test: Source | None,
    labels: LabelKind,
    validation: float | Source = 0.0,
    seed: int = 0,
    limits: Limits | None = None,
    fold_edges: Sequence[float] = (),
    *,
    is_raw: bool = False,
) -> Shard:
    """Read this rank's pieces. Clean numbers take one collective a source. Every rank raises the same error, if any."""
    limits = limits or Limits()
    holding, whole, (schema, text_gaps, warnings) = _read_and_fit(files, group, train, labels, limits, is_raw=is_raw)
    train, encoder = holding.source, Encoder(schema)
    notes = _notes_on_rows(train, whole, labels, schema)
    warnings = [*warnings, *vocabulary.warnings(schema, whole.rows), *_warnings_on_rows(train, whole)]
    has_gaps, held_out = bool(whole.gaps), {}
    for part, source in (("validation", validation), ("test", test)):
        if not isinstance(source, Source):
            continue
        held, seen = _read_together(files, group, part, _with_training_types(source, schema), labels, limits)
        LabelCoder(schema).check_known(source.name, {spelling: rows for spelling, (_, rows) in seen.labels.items()})
        notes += [*_notes_on_rows(source, seen, labels, schema), *check_indices(source, seen.low, seen.high, schema)]
        warnings += [warn_of_encoding(source.name)] if seen.has_guessed_encoding else []
        has_gaps |= bool(seen.gaps)
        held_out[part] = assemble(held, seen, schema, encoder, remarks := Remarks())["train"]
        if schema.text_places:
            on_cells = report(_merge_over_ranks(group, remarks, _merge_remarks), source.name)
            notes, warnings = notes + on_cells[0], warnings + on_cells[1]
    share = 0.0 if isinstance(validation, Source) else validation
    parts = assemble(holding, whole, schema, encoder, Remarks(), share, seed, fold_edges) | held_out
    columns = list_columns(schema, whole.gaps | text_gaps) if train.is_table else []
    if has_gaps and not schema.is_raw:
        schema = fill_gaps(schema, parts, group)
    return Shard(schema, parts, notes, warnings, columns)


def _read_and_fit(
    files: Files, group: Group, source: Source, labels: LabelKind, limits: Limits, *, is_raw: bool, is_new: bool = False
) -> tuple[Holding, Survey, Fit]:
    holding, whole = _read_together(files, group, "train", source, labels, limits, is_new=is_new)
    if is_precise := _needs_float64(group, holding, whole):
        holding, whole = _in_float64(files, group, holding, whole, labels, limits)
    try:
        return holding, whole, fit_schema(holding, whole, labels, group, is_precise=is_precise, is_raw=is_raw)
    except NotText as misread:
        revised = misread.revised
    holding.blocks.clear()
    return _read_and_fit(files, group, revised, labels, limits, is_raw=is_raw, is_new=True)


def _merge_over_ranks(group: Group, own: T, merge: Callable[[Sequence[T]], T]) -> T:
    decode = msgspec.msgpack.Decoder(type(own)).decode

    def merge_messages(messages: Sequence[bytes]) -> bytes:
        return msgspec.msgpack.encode(merge([*map(decode, messages)]))

    return decode(reduce_bytes(group, msgspec.msgpack.encode(own), merge_messages))


def _merge_remarks(parts: Sequence[Remarks]) -> Remarks:
    merged = Remarks()
    for part in parts:
        merged.merge(part)
    return merged


def _read_together(
    files: Files, group: Group, part: str, source: Source, labels: LabelKind, limits: Limits, *, is_new: bool = False
) -> tuple[Holding, Survey]:
    """Read the source, and again for as long as its rows show that a guess about it was wrong."""
    holding = limits.begin(part, source, labels, may_restore=not is_new)
    while True:
        own = [piece for piece in deal(holding.source, group.workers) if piece.rank == group.rank]
        whole = _merge_over_ranks(group, holding.read(files, own, limits.must_pause), merge)
        revised = source  # if a kill left the ranks' saved rows at different readings, all begin again
        if whole.source:
            if whole.is_unfinished:
                limits.hand_over()
            if (revised := revise(holding.source, whole)) == holding.source:
                break
        holding.blocks.clear()
        holding = limits.begin(part, revised, labels, may_restore=False)
    if not whole.rows:
        raise has_no_rows(source.name, whole.unlabelled, whole.weightless)
    return holding, whole


def _needs_float64(group: Group, holding: Holding, whole: Survey) -> bool:
    """Jobs of version 1 stay float32, as their checkpoints were."""
    if not whole.may_be_damaged or holding.source.is_version_1_table:
        return False
    own = np.full((3, whole.high + 1), -np.inf) if holding.extremes is None else holding.extremes
    return is_damaged(group.all_reduce(own, "max"))


def _in_float64(
    files: Files, group: Group, holding: Holding, whole: Survey, labels: LabelKind, limits: Limits
) -> tuple[Holding, Survey]:
    """A damaged column mostly shows in a rank's first rows. If it showed later, the earlier ones are read again."""
    if not whole.has_rounded:
        return holding, whole
    holding.blocks.clear()
    return _read_together(files, group, "train", replace(holding.source, is_precise=True), labels, limits, is_new=True)


def _with_training_types(test: Source, schema: Schema) -> Source:
    """Held-out data, with the types that the training rows turned out to have."""
    if test.is_table and (columns := test.columns):
        test = replace(test, columns=replace(columns, text=[columns.features[place] for place in schema.text_places]))
    else:
        check_needs_no_table(schema, test.name)
    return replace(test, is_precise=schema.is_precise)


def _notes_on_rows(source: Source, whole: Survey, labels: LabelKind, schema: Schema) -> list[str]:
    transforms = map(restore, schema.transforms)
    unfilled = {each.places[0] for each in transforms if each.replaces_column and not each.fills_gaps}
    filled = sum(count for place, count in whole.gaps.items() if place not in unfilled)
    dropped = note_dropped(source.name, whole.unlabelled, whole.totals, whole.weightless, labels)
    return [*dropped, *note_filled(source.name, 0 if schema.is_raw else filled)]


def _warnings_on_rows(source: Source, whole: Survey) -> list[str]:
    warnings = [warn_of_rounding(source.name)] if whole.has_lost_units else []
    if whole.has_guessed_encoding:
        warnings.append(warn_of_encoding(source.name))
    if whole.new_keys:
        warnings.append(
            f"Some rows of {source.name} have keys that its first rows lack, such as {min(whole.new_keys)!r}. They "
            "are left out. To train on them, give the first row all keys, with null where it has no value."
        )
    return warnings


def fit_schema(
    holding: Holding,
    whole: Survey,
    labels: LabelKind,
    group: Group,
    *,
    is_precise: bool,
    is_raw: bool,
    share: float = 1.0,
) -> Fit:
    """The schema that all ranks' rows imply. ``share`` is below 1 if they are only a sample."""
    source = holding.source
    base = 0 if source.has_own_indices and whole.low == 0 else 1
    schema = outline(source) or Schema(features=source.width or 0, index_base=base)
    found = whole.high + 1 - base_of(source, schema)
    if source.width is not None and found > source.width:
        raise InputError(f"{source.name} has {found} features, but 'num_features' is {source.width}. Raise it.")
    width = max(found, source.width or 0)
    schema = replace(schema, features=width, is_precise=is_precise, is_raw=is_raw and source.is_table)
    if labels == "classes":
        classes, class_type = list_classes(source, list(whole.labels), whole.rows)
        schema = replace(schema, classes=classes, class_type=class_type)
    fit, columns = Fit(schema, {}, []), schema.columns
    if columns and (columns.text or columns.kinds or columns.crosses):
        from lambdaml.features.fitting import fit_features  # imports every transform

        fit = fit_features(schema, source, partial(batches_of, holding, whole, schema), group, whole.rows, share)
    if fit.schema.features <= 0:
        remedy = "Check --min-count, and that its columns are not empty" if source.is_table else "Check --format"
        raise InputError(f"{source.name} has labels but no features. {remedy}.")
    return fit
