"""From a table's cells to features. Training, ``predict`` and ``Model.predict`` all pass through here.

Numbers and categories come first, in the order of their columns, and then the features of each transform.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from lambdaml.data.block import Block
from lambdaml.data.cells import shown
from lambdaml.data.dataset import Dataset
from lambdaml.data.source import Schema
from lambdaml.errors import InputError, by_count, counted
from lambdaml.features.batch import Batch, Remarks, warn_of_no_dates
from lambdaml.features.categories import UNSEEN, Categories
from lambdaml.features.transform import Entries, Transform, restore
from lambdaml.sync.group import Group

_CELLS_AT_A_TIME = 1 << 20


class Encoder:
    """A missing or unseen category has no feature, so all its one-hot features are 0. For trees, it is NaN."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._transforms = schema, [*map(restore, schema.transforms)]
        self._categories = {place: Categories(schema, place) for place in schema.categories}
        self._pooled = {each.places[0] for each in self._transforms if each.pools_categories}
        if self._categories or self._transforms:
            self._direct = direct_places(schema, self._transforms)
            self._direct_firsts, self._firsts = first_features(schema, self._direct)

    @property
    def entries_per_row(self) -> float:
        """About how many features the transforms set."""
        return sum(each.entries_per_row for each in self._transforms)

    def encode(self, block: Block, remarks: Remarks) -> Block:
        """It may overwrite the block. Gaps stay NaN while the schema has no means."""
        if block.values.dtype == np.float64 and not self._schema.is_precise:
            block.values = block.values.astype(np.float32)
        if not (self._categories or self._transforms):
            if block.counts is None:
                block.values = self._fill(block.values, slice(None), remarks)
            return block
        encoded = self._expand(block, remarks) if block.rows else Block.dense(block.values[:, :0], block.labels)
        encoded.weights, encoded.exposures, encoded.kept = block.weights, block.exposures, block.kept
        return encoded

    def _expand(self, block: Block, remarks: Remarks) -> Block:
        batch = Batch(block, self._schema, remarks=remarks)
        batch.categories = {place: self._find_categories(batch, place) for place in self._categories}
        transformed = [transform.apply(batch) for transform in self._transforms]
        values = block.values if len(self._direct) == block.values.shape[1] else block.values[:, self._direct]
        direct = self._direct_entries(self._fill(values, self._direct, remarks), batch)
        counts, features, joined = _join([direct, *transformed], [0, *self._firsts], values.dtype)
        return Block.sparse(np.asarray(joined), features, counts, block.labels)

    def _fill(self, values: NDArray[Any], places: Any, remarks: Remarks) -> NDArray[Any]:
        if not (self._schema.means and (gaps := np.isnan(values)).any()):
            return values
        remarks.filled += int(gaps.sum())
        return np.where(gaps, np.array(self._schema.means, values.dtype)[places], values)

    def _find_categories(self, batch: Batch, place: int) -> NDArray[np.intp]:
        cells = batch.spellings(place)
        found = self._categories[place].find(cells.words).take(cells.codes)
        if place not in self._pooled and (unseen := cells.codes[found == UNSEEN]).size:
            example = min(cells.words.take(np.unique(unseen)).to_list())
            title = batch.columns.title(batch.columns.features[place])
            batch.remarks.unseen.add(unseen.size, f"{shown(example)} in {title}")
        return found

    def _direct_entries(self, values: NDArray[Any], batch: Batch) -> Entries:
        features = np.tile(self._direct_firsts.astype(np.int32), (batch.rows, 1))
        for place, found in batch.categories.items():
            slot = np.searchsorted(self._direct, place)
            if self._schema.is_raw:
                values[:, slot] = np.where(found >= 0, found, np.nan)
            else:
                features[:, slot] += np.maximum(found, 0)
                values[:, slot] = found >= 0
        is_set = (values := np.ascontiguousarray(values)) != 0
        return Entries(is_set.sum(axis=1), features[is_set], values[is_set])


def _join(parts: list[Entries], firsts: list[int], dtype: Any) -> Entries:
    """Stack sparse matrices horizontally. ``firsts`` are the features at which they begin."""
    if len(parts) == 1:
        return parts[0]
    counts = np.sum([part.counts for part in parts], axis=0)
    features, values = np.empty(counts.sum(), np.int32), np.ones(counts.sum(), dtype)
    free = np.cumsum(counts) - counts  # each row's next place
    for part, first in zip(parts, firsts, strict=True):
        places: Any = slice(None)
        if len(part.features) < len(features):
            places = np.repeat(free - np.cumsum(part.counts) + part.counts, part.counts) + np.arange(len(part.features))
        features[places] = part.features + first
        if part.values is not None:
            values[places] = part.values
        free += part.counts
    return Entries(counts, features, values)


def report(remarks: Remarks, name: str) -> tuple[list[str], list[str]]:
    """Notes and warnings on held-out or new rows. It raises if their dates may have been misread."""
    if remarks.misordered_dates.count:
        raise InputError(
            f"{name} has dates such as {remarks.misordered_dates.example}, whose day and month are not in the order "
            "of the training data. Write them as it did, or like 2025-01-31."
        )
    notes, warnings = [], []
    if count := remarks.unseen.count:
        notes.append(
            f"{counted(count, 'cells')} of {name} {by_count(count, 'holds', 'hold')} a category that training never "
            f"saw, such as {remarks.unseen.example}, and {by_count(count, 'counts', 'count')} as missing."
        )
    if count := remarks.no_dates.count:
        warnings.append(warn_of_no_dates(count, remarks.no_dates.example, f" of {name}"))
    return notes, warnings


def note_filled(name: str, count: int) -> list[str]:
    subject = f"{counted(count, 'missing numbers')} of {name}"
    return [f"{subject} {by_count(count, 'gets', 'get')} the training mean."] if count else []


def direct_places(schema: Schema, transforms: Sequence[Transform]) -> NDArray[np.intp]:
    """The input columns that are numbers or categories."""
    return np.delete(np.arange(schema.inputs), [each.places[0] for each in transforms if each.replaces_column])


def one_hot_groups(schema: Schema) -> NDArray[np.intp]:
    """Each feature's group, or 0 for none. A row sets at most one feature of a group, to 1."""
    groups = np.zeros(schema.features, np.intp)
    transforms = [*map(restore, schema.transforms)]
    direct = direct_places(schema, transforms)
    direct_firsts, firsts = first_features(schema, direct)
    for place, first in zip(direct.tolist(), direct_firsts.tolist(), strict=True):
        if place in schema.categories:
            groups[first : first + schema.width_of(place)] = 1 + place
    for number, (transform, first) in enumerate(zip(transforms, firsts, strict=True)):
        if transform.is_one_hot:
            owner = transform.places[0] if len(transform.places) == 1 else schema.inputs + number
            groups[first : first + transform.width] = 1 + owner
    return groups


def first_features(schema: Schema, direct: NDArray[np.intp]) -> tuple[NDArray[np.intp], list[int]]:
    """The index of the first feature of each of these columns, and of each transform."""
    by_place = np.ones(schema.inputs, np.intp)
    by_place[list(schema.categories)] = [*map(schema.width_of, schema.categories)]
    widths = np.concatenate((by_place[direct], np.array([each.width for each in schema.transforms], np.intp)))
    firsts = np.cumsum(widths) - widths
    return firsts[: len(direct)], firsts[len(direct) :].tolist()


def category_features(schema: Schema) -> dict[int, int]:
    """The features that hold a category's number, each with its column's place. Only a raw schema has any."""
    if not (schema.is_raw and schema.categories):
        return {}
    direct = direct_places(schema, [*map(restore, schema.transforms)]).tolist()
    return {feature: place for feature, place in enumerate(direct) if place in schema.categories}


def with_means(schema: Schema, means: Any) -> Schema:
    """The schema with what each column's gaps become, from the features' means.

    Rounding keeps the model file independent of the order of the sum.
    """
    transforms = [*map(restore, schema.transforms)]
    direct = direct_places(schema, transforms)
    direct_firsts, firsts = first_features(schema, direct)
    means, by_place = np.append(means, 0).astype(np.float32), np.zeros(schema.inputs)
    by_place[direct] = means[direct_firsts]
    by_place[list(schema.categories)] = 0
    for each, first in zip(transforms, firsts, strict=True):
        if each.fills_gaps:
            by_place[each.places[0]] = means[first]
    return replace(schema, means=by_place.tolist())


def fill_gaps(schema: Schema, parts: dict[str, Dataset], group: Group) -> Schema:
    """Fill missing numbers in place with the training mean over all shards, or 0 if a column has no number."""
    sums, counts = np.zeros((2, schema.features))
    for features, _, weights, _ in parts["train"].chunks():
        weights = np.ones(features.shape[0]) if weights is None else weights
        values = features.data if parts["train"].is_sparse else features
        gaps = np.isnan(values)
        values[gaps] = 0
        sums += weights @ features
        if parts["train"].is_sparse:
            gap_weights = np.bincount(
                features.indices[gaps], np.repeat(weights, np.diff(features.indptr))[gaps], len(sums)
            )
        else:
            gap_weights = weights @ gaps
        counts += weights.sum() - gap_weights
    sums, counts = group.all_reduce(np.stack((sums, counts)))
    schema = with_means(schema, means := (sums / np.where(counts > 0, counts, 1)).astype(np.float32))
    for data in parts.values():
        values = data.features.data if data.is_sparse else data.features.reshape(-1)
        for start in range(0, len(values), _CELLS_AT_A_TIME):
            places = start + np.flatnonzero(np.isnan(values[start : start + _CELLS_AT_A_TIME]))
            values[places] = means[data.features.indices[places] if data.is_sparse else places % schema.features]
    return schema
