"""A block of a table as transforms see it, and counts of the unusual cells that they meet."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from lambdaml.data.block import Block
from lambdaml.data.cells import canonical, missing_words
from lambdaml.data.source import Columns, Schema
from lambdaml.data.words import Words

_TRUTHS = ("true", "True", "TRUE", "false", "False", "FALSE")


class Cells(NamedTuple):
    """A text column."""

    codes: NDArray[np.intp]  # each row's place among the words
    words: Words

    def count_rows(self) -> NDArray[np.intp]:
        """Of each word. It can be 0, where rows were dropped."""
        return np.bincount(self.codes, minlength=len(self.words))


class Examples(msgspec.Struct):
    """How many cells are of some sort, and one of them. That one is the same however the rows are split."""

    count: int = 0
    example: str = ""

    def add(self, count: int, example: str) -> None:
        if count:
            self.example = min(self.example, example) if self.count else example
            self.count += count

    def merge(self, other: "Examples") -> None:
        self.add(other.count, other.example)


class Remarks(msgspec.Struct):
    """The cells that encoding had to fill in or could not read, for notes and warnings."""

    filled: int = 0  # missing numbers
    unseen: Examples = msgspec.field(default_factory=Examples)  # categories
    no_dates: Examples = msgspec.field(default_factory=Examples)
    misordered_dates: Examples = msgspec.field(default_factory=Examples)

    def merge(self, other: "Remarks") -> None:
        self.filled += other.filled
        self.unseen.merge(other.unseen)
        self.no_dates.merge(other.no_dates)
        self.misordered_dates.merge(other.misordered_dates)


def missing_in(columns: Columns, place: int) -> frozenset[str]:
    """The words that are a gap in this text column. Among stored strings, ``NA`` is none."""
    is_literal = columns.features[place] in columns.literal_text
    return missing_words((columns.missing or ()) if is_literal else columns.missing)


class Batch:
    """Columns are named by their place among the table's input columns."""

    def __init__(self, block: Block, schema: Schema, first_row: int = 0, remarks: Remarks | None = None) -> None:
        """``first_row`` counts within the whole data set."""
        assert schema.columns is not None
        self.schema, self.columns, self.rows, self.first_row = schema, schema.columns, block.rows, first_row
        self.remarks, self._block = remarks or Remarks(), block
        self.categories: dict[int, NDArray[np.intp]] = {}  # what the encoder has found each row's category to be

    def is_text(self, place: int) -> bool:
        return place in self._block.words

    def numbers(self, place: int) -> NDArray[np.float64]:
        """Rounded as the model's features are, with NaN for a gap."""
        values = self._block.values[:, place]
        return (values if self.schema.is_precise else values.astype(np.float32)).astype(np.float64)

    def spellings(self, place: int) -> Cells:
        """As the file has them."""
        return Cells(self._block.values[:, place].astype(np.intp), self._block.words[place])

    def text(self, place: int) -> Cells:
        """Without blanks around the words. A gap is the empty word."""
        (codes, words), missing = self.spellings(place), missing_in(self.columns, place)
        first, last, fingerprints = _fingerprint(words)
        may_change = _may_be_blank(first) | _may_be_blank(last) | _may_be_among(fingerprints, missing)
        may_change &= fingerprints >> 16 > 0  # the length: an empty word has no first or last byte
        return Cells(codes, words.rewrite(may_change, lambda word: "" if word.strip() in missing else word.strip()))

    def values(self, place: int) -> Cells:
        """Like ``text``, with one spelling for each value: pandas reads ``007`` as 7, and writes that as ``7.0``."""
        (codes, words), missing = self.text(place), missing_in(self.columns, place)
        (first, _, fingerprints), data = _fingerprint(words), words.array()
        may_be_number = ((first >= ord("0")) & (first <= ord("9"))) | (first == ord("-"))
        may_change = may_be_number & words.having((data == ord(".")) | (data == ord(":")))
        may_change |= words.having(data > 127) | _may_be_among(fingerprints, _TRUTHS)
        if (first == ord("0")).any():
            may_change |= (first == ord("0")) & ~words.having((data < ord("0")) | (data > ord("9")))

        def respell(word: str) -> str:
            value = canonical(word)
            return "" if value in missing else (value.lstrip("0") or "0") if value.isdecimal() else value

        return Cells(codes, words.rewrite(may_change, respell))


def _fingerprint(words: Words) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.intp]]:
    """Each word's first and last byte, and a number made of those and its length.

    NumPy finds by these the few words that may need rewriting, so that only those cost a call in Python.
    """
    starts, lengths = words.spans()
    first, last = words.array()[starts], words.array()[starts + lengths - 1]
    return first, last, lengths << 16 | first.astype(np.intp) << 8 | last


def _may_be_among(fingerprints: NDArray[np.intp], known: Iterable[str]) -> NDArray[np.bool_]:
    """True of every word that is among the known ones, and of few others."""
    found = np.zeros(len(fingerprints), bool)
    for word in filter(None, (word.encode(errors="backslashreplace") for word in known)):
        found |= fingerprints == len(word) << 16 | word[0] << 8 | word[-1]
    return found


def _may_be_blank(codes: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Whether each byte may belong to a blank."""
    return (codes <= ord(" ")) | (codes > 127)


def warn_of_no_dates(count: int, example: str, where: str = "") -> str:
    if count == 1:
        return f"1 cell{where}, {example}, is not a date, and counts as missing."
    return f"{count:,} cells{where}, such as {example}, are not dates, and count as missing."
