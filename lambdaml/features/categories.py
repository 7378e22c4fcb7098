"""Finding a cell among a column's categories, and the feature that rare ones share."""

from functools import cached_property
from itertools import repeat
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.cells import canonical, missing_words
from lambdaml.data.source import Columns, Schema
from lambdaml.data.words import Words
from lambdaml.features.batch import Batch
from lambdaml.features.transform import Entries, Transform

MISSING, UNSEEN = -1, -2


class Categories:
    def __init__(self, schema: Schema, place: int) -> None:
        self._words = schema.categories[place]
        self._missing = missing_words(schema.missing)
        self._codes = {word: at for at, word in enumerate(Words.of(self._words).to_bytes())}

    def find(self, words: Words) -> NDArray[np.intp]:
        """Each word's place among the categories, or MISSING or UNSEEN."""
        spellings = words.to_bytes()
        codes = np.fromiter(map(self._codes.get, spellings, repeat(UNSEEN)), np.intp, len(spellings))
        for at in np.flatnonzero(codes == UNSEEN).tolist():
            codes[at] = self._find_respelt(spellings[at].decode())
        return codes

    def _find_respelt(self, word: str) -> int:
        if word.strip() in self._missing:
            return MISSING
        if (code := self._codes.get(canonical(word, keeps_times=True).encode())) is not None:
            return code
        if (value := canonical(word)) in self._canonical_codes:
            return self._canonical_codes[value]
        return MISSING if value in self._missing else UNSEEN

    @cached_property
    def _canonical_codes(self) -> dict[str, int]:
        return {canonical(word): at for at, word in enumerate(self._words)}


class Rare(Transform, kw_only=True):
    """Whether a cell holds none of its column's categories: one that --min-count has pooled, or a new one."""

    kind: ClassVar = "rare"
    is_one_hot: ClassVar = True
    replaces_column: ClassVar = False
    pools_categories: ClassVar = True

    def apply(self, batch: Batch) -> Entries:
        return Entries.one_hot(np.where(batch.categories[self.places[0]] == UNSEEN, 0, -1))

    def names(self, columns: Columns) -> list[str]:
        return [f"{columns.name(self.places[0])}=(rare)"]

    def describe(self) -> str:
        return "category, rare ones pooled"
