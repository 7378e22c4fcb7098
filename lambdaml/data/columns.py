"""Which column is the label, and which are features."""

from collections.abc import Sequence
from dataclasses import dataclass

from lambdaml.data.cells import MISSING, shown, to_number
from lambdaml.data.source import Columns, LabelKind, Schema
from lambdaml.errors import InputError, suggest

LABEL_NAMES = ("label", "target", "class", "y")


@dataclass(frozen=True)
class Sample:
    """A few rows of a table."""

    name: str
    count: int
    header: list[str] | None
    rows: list[list[str]]

    def find(self, wanted: str, option: str) -> int:
        """A column by name, in any letter case, or by position from 0; -1 is the last."""
        for spell in (str, str.casefold):
            matches = [at for at, name in enumerate(self.header or ()) if spell(name) == spell(wanted)]
            if len(matches) > 1:
                raise InputError(f"{self.name} has {len(matches)} columns named {wanted!r}. Rename one.")
            if matches:
                return matches[0]
        if wanted.removeprefix("-").isdecimal() and -self.count <= int(wanted) < self.count:
            return int(wanted) % self.count
        by_name = f"one of {', '.join(self.header[:30])}, or " if self.header else ""
        raise InputError(
            f"{option} {wanted}: {self.name} has no such column.{suggest(wanted, self.header or ())} "
            f"Give {by_name}a position from 0 to {self.count - 1}."
        )

    def title(self, column: int) -> str:
        return f"column {self.header[column]!r}" if self.header else f"column {column}"

    def could_be_label(self, column: int, kind: LabelKind) -> bool:
        cells = [row[column] for row in self.rows if row[column] not in MISSING]
        numbers = [to_number(cell) for cell in cells]
        if kind == "numbers":
            return None not in numbers
        repeats = 2 <= len(set(cells)) <= max(3, len(cells) // 2)
        return repeats and all(number is None or number.is_integer() for number in numbers)


def order_by_name(names: Sequence[object], wanted: Sequence[str]) -> list[int]:
    """Where a data frame has the model's features."""
    places = {name: at for at, name in enumerate(names)}
    if absent := [name for name in wanted if name not in places]:
        raise InputError(f"X lacks the model's columns {', '.join(absent[:10])}. Add them, or pass a plain array.")
    return [places[name] for name in wanted]


def for_training(sample: Sample, kind: LabelKind, label: str | None, drop: Sequence[str]) -> tuple[Columns, list[str]]:
    """The layout, and notes on what was decided for the user."""
    dropped = {sample.find(name, "--drop") for name in drop}
    notes = []
    if sample.header and sample.header[0] in ("", "Unnamed: 0") and sample.count > 2:
        dropped.add(0)
        notes.append("The unnamed first column is a row index, and is left out.")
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
    if chosen is not None and sample.header is None and len(sample.rows) > 5:
        first, *rest = (to_number(row[chosen]) for row in sample.rows)
        if first is None and None not in rest and sample.rows[0][chosen] not in MISSING:
            raise InputError(
                f"{sample.name}, line 1: {shown(sample.rows[0][chosen])} stands above labels that are numbers. "
                "If the line is a header, name that column 'label'; if not, correct the cell."
            )
    if not (features := [column for column in kept if column != chosen]):
        raise InputError(f"{sample.name} has no column left for features. Check --drop, --label and --format.")
    return Columns(count=sample.count, label=chosen, features=features, header=sample.header), notes


def _is_named_label(sample: Sample, column: int) -> bool:
    """Where no label is needed, ``y`` is more likely a coordinate."""
    return sample.header is not None and sample.header[column].casefold() in LABEL_NAMES[:3]


def _guess_label(sample: Sample, kind: LabelKind, kept: list[int]) -> int:
    named = [column for column in kept if sample.header and sample.header[column].casefold() in LABEL_NAMES]
    ends = sorted({kept[0], kept[-1]})
    candidates = named or [column for column in ends if sample.could_be_label(column, kind)]
    if len(candidates) > 1 and not named:
        # Features are numbers, so a column of words can only be the label.
        candidates = [c for c in candidates if all(to_number(row[c]) is None for row in sample.rows)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        reason = f"it could be {' or '.join(map(sample.title, candidates))}"
    elif kind == "classes":
        reason = "neither the first nor the last column holds classes (for a continuous label, add --model linear)"
    else:
        reason = "neither the first nor the last column holds numbers"
    raise InputError(f"Cannot tell which column of {sample.name} is the label: {reason}. Name it with --label.")


def for_schema(sample: Sample, schema: Schema, kind: LabelKind, label: str | None) -> tuple[Columns, list[str]]:
    """The layout of held-out or new rows, with the features in the model's order."""
    chosen = None if label is None else sample.find(label, "--label")
    trained = schema.columns
    if sample.header and schema.feature_names:
        wanted = [*schema.feature_names, *filter(None, [schema.label_name if kind != "none" else None])]
        known = {name.casefold() for name in sample.header}
        if absent := [
            name for name in wanted[: None if chosen is None else schema.features] if name.casefold() not in known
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
    extra = [c for c in range(sample.count) if c != chosen and c not in set(features)]
    extra = [c for c in extra if not (sample.header and sample.header[c] in old)]
    unusual = extra and not (trained and sample.count == trained.count and not sample.header)
    notes = [f"{sample.name} has {len(extra)} more columns than the model; they are ignored."] if unusual else []
    return Columns(count=sample.count, label=chosen, features=features, header=sample.header), notes


def _by_position(sample: Sample, schema: Schema, kind: LabelKind, label: int | None) -> tuple[int | None, list[int]]:
    trained = schema.columns
    dropped = trained.count - schema.features - (trained.label is not None) if trained else 0
    if trained and dropped and sample.count > schema.features:
        lacks_only_label = kind == "none" and label is None and sample.count == trained.count - 1
        # With one dropped column, as many cells could also be the features and the label.
        if trained.label is not None and lacks_only_label and dropped > 1:
            return None, [column - (column > trained.label) for column in trained.features]
        if label is None or sample.count > schema.features + 1:
            raise InputError(
                f"{sample.name} has {sample.count} columns and the training data had {trained.count}, some of them "
                "dropped, so its features cannot be told by position. Give it all those columns, or only the features."
            )
    labelled = kind != "none" or (sample.count > schema.features and not (trained and trained.label is None))
    if label is None and labelled:
        if trained and trained.label in (0, trained.count - 1):
            label = 0 if trained.label == 0 else sample.count - 1
        else:
            label = _guess_label(sample, "classes" if schema.classes else "numbers", list(range(sample.count)))
    features = [column for column in range(sample.count) if column != label]
    if len(features) < schema.features:
        raise InputError(
            f"{sample.name} has {len(features)} feature columns, and the model needs {schema.features}. "
            "Give it the columns of the training data."
        )
    return label, features[: schema.features]
