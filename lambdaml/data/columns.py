"""Which column is the label, and which are features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lambdaml.data.cells import MISSING, shown, to_number
from lambdaml.data.sample import LABEL_NAMES, Sample
from lambdaml.data.source import Columns, LabelKind, Schema
from lambdaml.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a data set. With a ``schema`` it is matched to a model; without, it defines one."""

    labels: LabelKind
    format: str | None = None
    label: str | None = None
    label_file: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    schema: Schema | None = None

    def lay_out(self, sample: Sample, labels: LabelKind) -> tuple[Columns, list[str]]:
        if self.schema is None:
            return _for_training(sample, labels, self)
        return _for_schema(sample, self.schema, labels, self.label)


def order_by_name(names: Sequence[object], wanted: Sequence[str]) -> list[int]:
    """Where a data frame has the model's features."""
    places = {name: at for at, name in enumerate(names)}
    if absent := [name for name in wanted if name not in places]:
        raise InputError(f"X lacks the model's columns {', '.join(absent[:10])}. Add them, or pass a plain array.")
    return [places[name] for name in wanted]


def _for_training(sample: Sample, kind: LabelKind, reading: Reading) -> tuple[Columns, list[str]]:
    """The layout, and notes on what was decided for the user."""
    dropped, label, notes = {sample.find(name, "--drop") for name in reading.drop}, reading.label, []
    text = sample.text | {sample.find(name, "--categorical") for name in reading.categorical}
    for column, name in enumerate(sample.header or ()):
        if name == "" and sample.rows and not sample.cells(column):
            dropped.add(column)
        elif ((column, name) == (0, "") or re.fullmatch(r"Unnamed: 0(\.\d+)*", name)) and sample.count > 2:
            dropped.add(column)
            notes.append(f"The unnamed column {column} is a row index, and is left out.")
    kept = [column for column in range(sample.count) if column not in dropped]
    chosen = None
    if label is not None:
        chosen = sample.find(label, "--label")
    elif kind != "none" and kept:
        chosen = _guess_label(sample, kind, kept)
        notes.append(f"The label is {sample.title(chosen)}. Choose another with --label.")
    elif named := [column for column in kept if _is_named_label(sample, column)]:
        chosen = named[0]
        notes.append(f"The {sample.title(chosen)} is taken for a label, and left out.")
    if chosen is not None and chosen not in text:
        _check_first_label(sample, chosen)
    if not (features := [column for column in kept if column != chosen]):
        raise InputError(f"{sample.name} has no column left for features. Check --drop, --label and --format.")
    return Columns(
        count=sample.count,
        label=chosen,
        features=features,
        header=sample.header,
        text=[column for column in features if column in text],
        has_numeric_classes=kind == "classes"
        and chosen is not None
        and chosen not in text
        and _is_numbered(sample, chosen),
    ), notes


def _is_numbered(sample: Sample, column: int) -> bool:
    """Whether words among these labels are too few to be classes of their own, as "3+" or "other" may be."""
    cells = sample.cells(column)
    return bool(cells) and sum(to_number(cell) is None for cell in cells) <= min(
        len(cells) / 5, max(1, len(cells) / 100)
    )


def _check_first_label(sample: Sample, column: int) -> None:
    if sample.header is None and len(sample.rows) > 5:
        first, *rest = (to_number(row[column]) for row in sample.rows)
        if first is None and None not in rest and sample.rows[0][column] not in MISSING:
            raise InputError(
                f"{sample.name}, line {sample.first_line + 1}: {shown(sample.rows[0][column])} stands above labels "
                "that are numbers. If the line is a header, name that column 'label'; if not, correct the cell."
            )


def _is_named_label(sample: Sample, column: int) -> bool:
    """Where no label is needed, ``y`` is more likely a coordinate."""
    return sample.header is not None and sample.header[column].casefold() in LABEL_NAMES[:3]


def _guess_label(sample: Sample, kind: LabelKind, kept: list[int]) -> int:
    named = [column for column in kept if sample.header and sample.header[column].casefold() in LABEL_NAMES]
    filled = [column for column in kept if any(row[column] for row in sample.rows)] or kept
    ends = sorted({filled[0], filled[-1]})
    if kind == "numbers":
        candidates = named or [c for c in ends if c not in sample.text and not sample.counts_rows(c)]
    else:
        candidates = named or [column for column in ends if sample.could_hold_classes(column)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        reason = f"it could be {' or '.join(map(sample.title, candidates))}"
    elif kind == "classes":
        reason = "neither the first nor the last column holds classes (for a continuous label, add --model linear)"
    else:
        reason = "neither the first nor the last column holds numbers"
    raise InputError(f"Cannot tell which column of {sample.name} is the label: {reason}. Name it with --label.")


def _for_schema(sample: Sample, schema: Schema, kind: LabelKind, label: str | None) -> tuple[Columns, list[str]]:
    """The layout of held-out or new rows, with the features in the model's order."""
    chosen = None if label is None else sample.find(label, "--label")
    trained = schema.columns
    if trained and sample.header and sample.header == trained.header and chosen in (None, trained.label):
        chosen, features = trained.label, trained.features  # even where names repeat
    elif sample.header and schema.feature_names:
        wanted = [*schema.feature_names, *filter(None, [schema.label_name if kind != "none" else None])]
        known = {name.casefold() for name in sample.header}
        if absent := [
            name for name in wanted[: None if chosen is None else schema.inputs] if name.casefold() not in known
        ]:
            raise InputError(f"{sample.name} lacks the model's columns {', '.join(absent[:10])}. Add them.")
        places = {name: at for at, name in enumerate(sample.header) if sample.header.count(name) == 1}
        features = [places[name] if name in places else sample.find(name, "column") for name in schema.feature_names]
        if chosen is None and schema.label_name and schema.label_name.casefold() in known:
            chosen = sample.find(schema.label_name, "column")
    elif trained and sample.count == trained.count and chosen in (None, trained.label):
        chosen, features = trained.label, trained.features
    else:
        chosen, features = _by_position(sample, schema, kind, chosen)
    if chosen is None and kind != "none":
        chosen = _guess_label(sample, kind, [c for c in range(sample.count) if c not in features] or features)
    old = set(trained.header or ()) if trained else set()
    extra = [c for c in {*range(sample.count)} - {*features, chosen} if not (sample.header and sample.header[c] in old)]
    unusual = extra and not (trained and sample.count == trained.count and not sample.header)
    notes = [f"{sample.name} has {len(extra)} more columns than the model; they are ignored."] if unusual else []
    text = [features[place] for place in schema.categories]
    return Columns(count=sample.count, label=chosen, features=features, header=sample.header, text=text), notes


def _by_position(sample: Sample, schema: Schema, kind: LabelKind, label: int | None) -> tuple[int | None, list[int]]:
    trained = schema.columns
    dropped = trained.count - schema.inputs - (trained.label is not None) if trained else 0
    if trained and dropped and sample.count > schema.inputs:
        lacks_only_label = kind == "none" and label is None and sample.count == trained.count - 1
        # With one dropped column, as many cells could also be the features and the label.
        if trained.label is not None and lacks_only_label and dropped > 1:
            return None, [column - (column > trained.label) for column in trained.features]
        if label is None or sample.count > schema.inputs + 1:
            raise InputError(
                f"{sample.name} has {sample.count} columns and the training data had {trained.count}, some of them "
                "dropped, so its features cannot be told by position. Give it all those columns, or only the features."
            )
    labelled = kind != "none" or (sample.count > schema.inputs and not (trained and trained.label is None))
    if label is None and labelled:
        if trained and trained.label in (0, trained.count - 1):
            label = 0 if trained.label == 0 else sample.count - 1
        else:
            label = _guess_label(sample, "classes" if schema.classes else "numbers", list(range(sample.count)))
    features = [column for column in range(sample.count) if column != label]
    if len(features) < schema.inputs:
        raise InputError(
            f"{sample.name} has {len(features)} feature columns, and the model needs {schema.inputs}. "
            "Give it the columns of the training data."
        )
    return label, features[: schema.inputs]
