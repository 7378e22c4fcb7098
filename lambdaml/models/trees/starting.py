"""The trees of --init, rewritten for a job whose features and categories may have other numbers."""

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.cells import shown
from lambdaml.data.source import Schema
from lambdaml.data.words import Words
from lambdaml.features.categories import Categories
from lambdaml.features.encoding import category_features
from lambdaml.features.matching import transforms_by_columns
from lambdaml.features.names import name_features
from lambdaml.features.transform import NO_MATCH
from lambdaml.models.earlier import EarlierModel
from lambdaml.models.trees.losses import TreeLoss
from lambdaml.models.trees.model import TreesModel
from lambdaml.models.trees.text import BY_CATEGORY, Tree


def earlier_trees(earlier: EarlierModel, schema: Schema, loss: TreeLoss) -> list[Tree]:
    model = TreesModel(earlier.about, earlier.arrays)
    if model._row_loss.header != loss.header:
        raise earlier.misfit(f"its objective is {model._row_loss.header}, and this job's is {loss.header}")
    features = np.full(earlier.about.schema.features, NO_MATCH)
    is_matched = earlier.match.sources != NO_MATCH
    features[earlier.match.sources[is_matched]] = np.flatnonzero(is_matched)
    _check_columns(earlier, schema, features)
    ours, codes = category_features(schema), {}
    for feature, place in category_features(earlier.about.schema).items():
        words = Words.of(earlier.about.schema.categories[place])
        codes[feature] = Categories(schema, ours[features[feature]]).find(words)
    return [_renumber(tree, features, codes) for tree in model._trees]


def _check_columns(earlier: EarlierModel, schema: Schema, features: NDArray[np.intp]) -> None:
    """A split means nothing on a column that has become another kind of feature, or is divided in another way."""
    theirs, ours = earlier.about.schema, transforms_by_columns(schema)
    for key, (_, transform) in transforms_by_columns(theirs).items():
        kind, columns = key[0], " and ".join(map(shown, key[1:]))
        if key not in ours and not transform.pools_categories:  # the new rows may have no rare category
            raise earlier.misfit(f"it reads {columns} as {transform.describe()}, and this job does not")
        if key in ours and ours[key][1].partition() != transform.partition():
            raise earlier.misfit(f"its {kind} features of {columns} have other edges or buckets than this job's")
    if not theirs.is_raw and not schema.is_raw:
        return
    plain = features[: theirs.features - sum(each.width for each in theirs.transforms)].tolist()
    were_categories, are_categories = category_features(theirs), category_features(schema)
    for before, now in enumerate(plain):
        if now == NO_MATCH or (before in were_categories) != (now in are_categories):
            name = shown(name_features(theirs)[before])
            raise earlier.misfit(f"its feature {name} is of another kind in this job, which --feature can change")


def _renumber(tree: Tree, features: NDArray[np.intp], codes: dict[int, NDArray[np.intp]]) -> Tree:
    if tree.leaves == 1:
        return tree
    before, kinds = tree.integers("split_feature"), tree.integers("decision_type")
    thresholds = tree.numbers("threshold")
    # A feature that the data lacks, such as a word, is 0 in every row. Such a split sends all rows where 0 went.
    is_absent = features[before] == NO_MATCH
    thresholds[is_absent], kinds[is_absent] = np.where(thresholds[is_absent] >= 0, 1e300, -1e300), 0
    tree = tree.changed(split_feature=np.maximum(features[before], 0), decision_type=kinds, threshold=thresholds)
    tree = tree.changed(split_gain=np.where(is_absent, 0, tree.numbers("split_gain")))
    if not (by_category := np.flatnonzero(kinds & BY_CATEGORY)).size:
        return tree
    sets = tree.category_sets()
    for split in by_category:
        # A category that the data lacks gets a negative code. It drops out, and is treated like an unseen one.
        sets[int(thresholds[split])] = codes[before[split]][sets[int(thresholds[split])]]
    return tree.with_category_sets(sets)
