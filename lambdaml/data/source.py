"""What is known about a data set before any worker reads it. It is part of the job's record."""

import re
from collections.abc import Container
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import force_setattr

from lambdaml.stores.address import with_slashes

MAX_INDEX = 50_000_000
MAX_CLASSES = 10_000
MAX_CATEGORIES = 1_000_000  # in all text columns together
MAX_CATEGORY_BYTES = 32 << 20  # they are kept in the model file's header
MAX_COLUMNS = 300_000
MAX_LINE_BYTES = 64 << 20

# What --feature can make of a column. The first are read as numbers, and the others as text.
NUMBER_KINDS = ("number", "log", "bins")
TEXT_KINDS = ("category", "hash", "text", "date", "date:dmy", "date:mdy", "date:ymd")

LabelKind: TypeAlias = Literal["classes", "numbers", "none"]
LabelRange: TypeAlias = Literal["any", "non-negative", "positive", "share"]  # of labels that are numbers
# Text is compared as it is. Among mixed labels, equal numbers are one class, and so are spellings of true.
ClassType: TypeAlias = Literal["number", "text", "bool", "mixed"]


class RowFault(Exception):
    """A row that cannot be read. ``line`` counts from 0 within the text or rows that the parser was given."""

    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


class DataFile(Struct, frozen=True, omit_defaults=True):
    url: str
    size: int
    version: str
    origin: "DataFile | None" = None  # the user's file, if this one is a copy or was unpacked from it

    def __post_init__(self) -> None:
        force_setattr(self, "url", with_slashes(self.url))  # older records from Windows have backslashes

    @property
    def name(self) -> str:
        return (self.origin or self).url


class Columns(Struct, frozen=True, kw_only=True):
    """Which columns of a table or array hold what."""

    count: int
    label: int | None
    features: list[int]
    header: list[str] | None = None
    text: list[int] = []  # those of the features that are read as text
    declared_text: list[int] = []  # those of ``text`` that the user or the file's types declared
    literal_text: list[int] = []  # those that are stored as strings, so "NA" is no gap and "1.0" is not "1"
    has_literal_labels: bool = False  # likewise
    has_numeric_classes: bool = False  # so that a word among the labels is a fault
    missing: list[str] | None = None  # the words of --missing
    kinds: dict[int, str] = {}  # what --feature and --categorical ask for
    crosses: list[tuple[int, int]] = []
    min_count: int = 1
    weight: int | None = None
    exposure: int | None = None
    kept: list[int] = []  # those that predict copies to its output
    kept_strings: list[int] = []  # those of them that are stored as strings

    def title(self, column: int) -> str:
        return title_of(self.header, column)

    def name(self, place: int) -> str:
        """The name of the column ``features[place]``. Without a header, names are ``x0``, ``x1`` and so on."""
        return self.header[self.features[place]] if self.header else f"x{place}"

    def places_without_label(self) -> dict[int, int]:
        """Where each other column is in a copy of the table that lacks the label."""
        others = (column for column in range(self.count) if column != self.label)
        return {column: place for place, column in enumerate(others)}

    def features_without_label(self) -> list[int]:
        """``features``, in such a copy."""
        places = self.places_without_label()
        return [places[column] for column in self.features]

    def text_places(self) -> list[int]:
        text = set(self.text)
        return [place for place, column in enumerate(self.features) if column in text]


def title_of(header: list[str] | None, column: int) -> str:
    return f"column {header[column]!r}" if header and header[column] else f"column {column}"


class Layout(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one file holds its rows. The defaults describe plain delimited text or LIBSVM."""

    format: Literal["text", "json", "parquet"] = "text"
    start: int = 0  # where the rows of a text begin, below any title
    lines: int = 0  # above ``start``
    newline: str = "\n"
    is_stream: bool = False  # it can be read only from its start: compressed, say, or in UTF-16
    expansion: float = 1.0  # about how many bytes of text it has for each stored byte
    encoding: str | None = None  # if it was given, or is UTF-16 or UTF-32
    row_groups: list[tuple[int, int]] = []  # of Parquet: the rows and the bytes of each
    names: list[str] | None = None  # its columns, unless they are the table's in the table's order
    partitions: dict[str, str] = {}  # columns that the names of its folders hold


class Npy(Struct, frozen=True):
    """Where an array lies in a .npy or idx file."""

    file: DataFile
    offset: int
    dtype: str
    shape: tuple[int, ...]
    fortran_order: bool


class ArrayPart(Struct, frozen=True, kw_only=True):
    """Features and their labels. With ``indptr`` and ``indices``, ``values`` is the data of a CSR matrix."""

    values: Npy
    labels: Npy | None = None
    indptr: Npy | None = None
    indices: Npy | None = None

    @property
    def rows(self) -> int:
        return self.indptr.shape[0] - 1 if self.indptr else self.values.shape[0]


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    format: str  # libsvm, npy, images, tagged or table; in records of version 1, a table is csv
    files: list[DataFile]
    paths: list[str] = []  # if DATA was more than ``name``
    pinned: bool = False  # file r belongs to rank r
    layouts: dict[int, Layout] = {}  # of the files that are unusual
    delimiter: str = ","
    has_quotes: bool = True  # else a quote is a character like any other
    has_header_row: bool = True  # if the columns have names at all
    decimal_comma: bool = False
    trailing_delimiter: bool = False
    may_end_in_totals: bool = False
    columns: Columns | None = None
    partition_keys: list[str] = []  # the last of the columns
    is_held_out: bool = False  # whether its columns were matched to a model's
    has_open_types: bool = False  # whether a word among numbers makes the column text. Else it is an error
    is_precise: bool = False  # whether numbers stay float64
    arrays: list[ArrayPart] = []
    image_shape: tuple[int, ...] = ()  # if each file is an image: the channels, height and width that it is given
    keeps_file_names: bool = False  # of images, for predict's output
    width: int | None = None  # the number of features, where something other than the rows fixes it
    most_classes: int | None = None
    label_range: LabelRange = "any"
    positive_tag: str | None = None
    passed_over: list[DataFile] = []  # found at ``name``, and not read
    notes: list[str] = []
    warnings: list[str] = []

    @property
    def size(self) -> int:
        return sum(map(self.size_of, range(len(self.files))))

    def size_of(self, file: int) -> int:
        """The file's bytes; for a stream, an estimate of its text's."""
        return round(self.files[file].size * self.layout_of(file).expansion)

    @property
    def is_table(self) -> bool:
        return self.format in ("table", "csv")

    @property
    def has_own_indices(self) -> bool:
        """Whether the file numbers the features, from 0 or from 1."""
        return self.format == "libsvm"

    @property
    def is_version_1_table(self) -> bool:
        """Such a job keeps that version's column types and float32, which its checkpoints depend on."""
        return self.format == "csv"

    @property
    def is_bytes(self) -> bool:
        are_bytes = (part.values.dtype == "|u1" and not part.indptr for part in self.arrays)
        return bool(self.image_shape or self.arrays) and all(are_bytes)

    def kept_names(self) -> dict[int, str]:
        """Of the columns that predict copies to its output, by their key in ``Block.kept``."""
        if (columns := self.columns) is None:
            return {0: "file"} if self.keeps_file_names else {}
        return {column: columns.header[column] if columns.header else f"column_{column}" for column in columns.kept}

    def layout_of(self, file: int) -> Layout:
        return self.layouts.get(file) or Layout()

    def all_files(self) -> list[DataFile]:
        """The data files, and those that hold an array's labels or indices."""
        arrays = (array for part in self.arrays for array in (part.labels, part.indptr, part.indices))
        return [*self.files, *(array.file for array in arrays if array)]


class Fitted(Struct, frozen=True):
    """A transform, as it is stored. ``lambdaml.features`` knows what its state means."""

    kind: str
    places: list[int]  # among a table's input columns
    width: int  # its number of features
    state: dict[str, Any]


class Schema(Struct, frozen=True, kw_only=True):
    """How rows become features and labels. All ranks agree on it, and the model file keeps it."""

    features: int
    index_base: int = 1  # the LIBSVM index of column 0
    classes: list[str] | None = None
    class_type: ClassType = "number"
    feature_names: list[str] | None = None
    label_name: str | None = None
    columns: Columns | None = None  # the training table's layout, for files without a header
    shape: tuple[int, ...] | None = None  # of one row, if it has several dimensions
    pixels: bool = False  # uint8 images, which a network sees divided by 255
    categories: dict[int, list[str]] = {}  # by place among a table's input columns; each is one feature
    transforms: list[Fitted] = []  # their features come last, in this order
    means: list[float] | None = None  # of a table's input columns, for their gaps
    is_precise: bool = False  # whether features are float64, since float32 would damage one of them
    # For trees on a table: a category is one feature that holds its number, a date is its parts, and a gap stays NaN.
    is_raw: bool = False

    @property
    def inputs(self) -> int:
        """The number of columns from which the features are made. ``feature_names`` names them."""
        if (self.transforms or self.is_raw) and self.columns:
            return len(self.columns.features)
        return self.features - sum(len(words) - 1 for words in self.categories.values())

    @property
    def outputs(self) -> int:
        """The number of classes, or 1 for a model that has none."""
        return len(self.classes or ()) or 1

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape or (self.features,)

    @property
    def missing(self) -> list[str] | None:
        """The words of --missing, if training was given any."""
        return self.columns.missing if self.columns else None

    def width_of(self, place: int) -> int:
        """The number of features of this column of numbers or categories."""
        return len(self.categories[place]) if place in self.categories and not self.is_raw else 1

    @property
    def text_places(self) -> list[int]:
        """Those of the input columns that are read as text."""
        return self.columns.text_places() if self.transforms and self.columns else sorted(self.categories)


def normalise_name(name: str) -> str:
    """Names match in any letter case, and without the blanks around them, which only some formats keep."""
    return name.strip().casefold()


def match_names(wanted: list[str], names: list[str]) -> list[int | None]:
    """The place of each wanted name among ``names``: as it is spelt, or else as ``normalise_name`` has it."""
    exact, taken = {name: at for at, name in enumerate(names)}, set(wanted)
    folded = {normalise_name(name): at for at, name in enumerate(names) if name not in taken}
    return [exact.get(name, folded.get(normalise_name(name))) for name in wanted]


def stored_name(name: str, stored: Container[str]) -> str:
    """The stored column that holds this one: ``embedding`` for ``embedding[3]``."""
    match = None if name in stored else re.fullmatch(r"(.*)\[\d+\]", name, re.DOTALL)
    return match[1] if match else name
