"""A few rows of a table: which is the header, what stands above it, and which columns hold text."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lambdaml.data.cells import (
    MISSING,
    TOTALS,
    holds_text,
    is_plain_number,
    looks_like_a_number,
    missing_words,
    to_number,
)
from lambdaml.data.guessing.dialect import Row, usual_width
from lambdaml.data.guessing.header import Hints, is_header
from lambdaml.data.source import normalise_name, title_of
from lambdaml.errors import InputError, abridge, counted, suggest

_REPEATED_OPTIONS = ("--drop", "--categorical", "--keep")
_MOST_NAMES_SHOWN = 10
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_YEARS = range(1900, 2101)


@dataclass(frozen=True)
class Sample:
    name: str
    count: int
    header: list[str] | None
    column: Callable[[int], list[str]] = lambda column: []  # its cells. Parquet's are fetched only when asked for
    text: frozenset[int] = frozenset()
    missing: frozenset[str] = MISSING
    # Of delimited text:
    first_line: int = 0  # below any title
    decimal_comma: bool = False
    is_padded: bool = False  # rows end in a delimiter, and so in empty cells
    has_row_names: bool = False  # as R writes them, with no cell above them in the header
    may_end_in_totals: bool = False
    # What a file's types say:
    typed_text: frozenset[int] = frozenset()
    strings: frozenset[int] = frozenset()
    mixed: frozenset[int] = frozenset()  # text in some parts, and numbers in others
    indexes: frozenset[int] = frozenset()  # of pandas
    unusable: Mapping[int, str] = field(default_factory=dict)  # with what each holds
    too_large: frozenset[int] = frozenset()  # to fetch only for a warning
    never_label: frozenset[int] = frozenset()  # partition columns, and the elements of a vector

    def find_all(self, wanted: str, option: str) -> list[int]:
        """Like ``find``, but a vector's name stands for all its elements: ``v`` for ``v[0]``, ``v[1]``."""
        pattern = re.compile(rf"{re.escape(wanted)}\[\d+\]", re.IGNORECASE)
        places = [at for at in sorted(self.never_label) if self.header and pattern.fullmatch(self.header[at])]
        return places or [self.find(wanted, option)]

    def find(self, wanted: str, option: str) -> int:
        """A column by name, in any letter case, or by position from 0; -1 is the last."""
        for spell in (str, normalise_name):
            matches = [at for at, name in enumerate(self.header or ()) if spell(name) == spell(wanted)]
            if len(matches) > 1:
                raise InputError(f"{self.name} has {len(matches)} columns named {wanted!r}. Rename one.")
            if matches:
                return matches[0]
        if wanted.removeprefix("-").isdecimal() and -self.count <= int(wanted) < self.count:
            return int(wanted) % self.count
        raise InputError(f"{option} {wanted}: {self.name} has no such column.{self._advise_on_name(wanted, option)}")

    def _advise_on_name(self, wanted: str, option: str) -> str:
        names = [name.strip() for name in wanted.split(",") if name.strip()]
        if len(names) > 1 and option in _REPEATED_OPTIONS:
            return f" To name several, repeat the option: {' '.join(f'{option} {name}' for name in names)}"
        by_name = f"one of {abridge(self.header, _MOST_NAMES_SHOWN)}, or " if self.header else ""
        return suggest(wanted, self.header or ()) or f" Give {by_name}a position from 0 to {self.count - 1}."

    def title(self, column: int) -> str:
        return title_of(self.header, column)

    def cells(self, column: int) -> list[str]:
        return [cell for cell in self.column(column) if cell not in self.missing]

    def could_hold_classes(self, column: int) -> bool:
        cells = self.cells(column)
        if not 2 <= len(set(cells)) <= max(3, len(cells) // 2):
            return False
        numbers = [number for cell in cells if (number := to_number(cell)) is not None]
        return column in self.text or (all(map(float.is_integer, numbers)) and not set(numbers) <= set(_YEARS))

    def is_named_id(self, column: int) -> bool:
        return bool(self.header and re.search(r"(?i:(^|[\W_])(id|index))$|[a-z]I[dD]$", self.header[column]))

    def looks_like_id(self, column: int) -> bool:
        """Whether a column of numbers looks like an id: by its name and never repeating, or by counting up."""
        cells = self.cells(column)
        if len(cells) < 10 or not all(cell.isdecimal() and len(cell) < 30 for cell in cells):
            return False
        first = [int(cell) for cell in cells[:30]]
        if self.is_named_id(column):
            return len(set(first)) == len(first)
        return first == list(range(first[0], first[0] + len(first)))


def warn_of_id(title: str) -> str:
    return f"The {title} looks like an id, from which a model can only memorise. Leave it out with --drop."


def take_sample(name: str, head: list[Row], later: list[Row], delimiter: str, hints: Hints, expected: int) -> Sample:
    """``expected`` is the number of columns that the model was trained on, if there is one."""
    comments = _count_comments(head, later, hints)
    head, every = head[comments:], [*head[comments:], *later]
    width = usual_width(every)
    body = [cells for _, cells in every if len(cells) == width]
    if has_row_names := _has_row_names(head[0][1], body, hints):
        head = [(head[0][0], ["", *head[0][1]]), *head[1:]]
    top = 0 if has_row_names else count_title_rows(head, width, body, hints)
    (first_line, first), rest = head[top], [cells for _, cells in [*head[top + 1 :], *later] if len(cells) == width]
    if (has_header := is_header(first, rest, hints)) is None:
        raise InputError(
            f"{name}, line {first_line + 1}: cannot tell whether {', '.join(first[:8])} names the columns or is a row. "
            "Say which, with --header yes or --header no."
        )
    filled = max(_filled_width(row) for row in [first, *rest])
    if filled > len(first) or (len(first) < width and not has_header):
        raise InputError(
            f"{name}, line {first_line + 1}: it has {counted(len(first), 'cells')}, but most lines have {width}. "
            "Correct the row; if it is a header, give every column a name."
        )
    if filled > width and rest:
        raise InputError(
            f"{name}, line {first_line + 1}: it has {filled} cells, but most lines have {width}. Correct it."
        )
    # Empty last columns are dropped, unless a model expects them and no header says otherwise.
    count = filled if has_header else max(filled, min(width, len(first), expected))
    first, rest = first[:count], [row[:count] for row in rest]
    header = first if has_header else None
    rows = [row for row in rest if row != header] if header else [first, *rest]
    totals = [row for row in rows if TOTALS.fullmatch(next(filter(None, row), ""))]
    # "Total" marks a row of sums only in the last row. If it recurs or comes earlier, it is a category.
    may_end_in_totals = not totals or (len(totals) == 1 and totals[0] is rows[-1] and len(rows) > 2)
    rows = rows[:-1] if totals and may_end_in_totals else rows
    gaps = missing_words(hints.missing, among_numbers=True)
    text = frozenset(column for column in range(count) if holds_text([row[column] for row in rows], gaps))
    if decimal_comma := _has_decimal_commas(name, rows, text, delimiter):
        rows = [[cell if at in text else cell.replace(",", ".") for at, cell in enumerate(row)] for row in rows]
    return Sample(
        name,
        count,
        header,
        lambda column: [row[column] for row in rows],
        text,
        missing_words(hints.missing),
        first_line,
        decimal_comma,
        is_padded=max(width, len(head[top][1])) > count,
        has_row_names=has_row_names,
        may_end_in_totals=may_end_in_totals,
    )


def _count_comments(head: list[Row], later: list[Row], hints: Hints) -> int:
    """Rows at the top that begin with ``#``. The last of them may be the header, as NumPy writes it."""
    marked = next((at for at, (_, cells) in enumerate(head) if not cells[0].startswith("#")), 0)
    if not marked:
        return 0
    width, may_have_header = usual_width([*head[marked:], *later]), hints.is_header is not False
    hints = hints._replace(is_header=None)
    body = [cells for _, cells in [*head[marked:], *later] if len(cells) == width]
    if is_header(body[0], body[1:], hints):
        return marked
    if may_have_header and len(last := head[marked - 1][1]) == width and is_header(last, body, hints):
        return marked - 1
    return next((at for at in range(marked) if not re.match(r"#+(\s|$)", head[at][1][0])), marked)


def _has_row_names(first: list[str], body: list[list[str]], hints: Hints) -> bool:
    """Whether the header is one cell short because each row begins with its own name or number, as R writes it."""
    if len(body) < 2 or not len(first) == len(body[0]) - 1 > 1 or not any(row[-1] for row in body):
        return False
    names = {row[0] for row in body if row[0].isdecimal() or not looks_like_a_number(row[0])}
    is_named = all(cell and not looks_like_a_number(cell) for cell in first)
    return is_named and len(names) == len(body) and not is_header(body[0], body[1:], Hints(label=hints.label))


def count_title_rows(head: list[Row], width: int, body: list[list[str]], hints: Hints) -> int:
    """Rows at the top that begin with words and are too short or too long for the table.

    They are a title if a header follows them, or if each is a single cell. Otherwise they are bad rows, to report.
    """
    full = max((sum(map(bool, row)) for row in body), default=0)

    def is_odd(cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell]
        is_misfit = _filled_width(cells) > width or len(cells) < full or 2 * len(filled) <= full
        return is_misfit and not looks_like_a_number(filled[0])

    odd = next((at for at, (_, cells) in enumerate(head[:100]) if not is_odd(cells)), 0)
    if not odd:
        return 0
    rest = [cells for _, cells in head[odd + 1 :] if len(cells) == width]
    is_prose = all(len(cells) == 1 or cells[0].startswith("#") for _, cells in head[:odd])
    return odd if is_prose or is_header(head[odd][1], rest, hints._replace(is_header=None)) else 0


def _filled_width(cells: list[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def _has_decimal_commas(name: str, rows: list[list[str]], text: frozenset[int], delimiter: str) -> bool:
    numbers = (cell for row in rows for at, cell in enumerate(row) if at not in text)
    with_comma = [cell for cell in numbers if "," in cell and is_plain_number(cell)]
    # Semicolons are used where the comma is the decimal point.
    if with_comma and delimiter != ";" and all(map(_THOUSANDS.fullmatch, with_comma)):
        raise InputError(
            f"{name}: the comma in {with_comma[0]!r} may separate thousands or decimals. Save the numbers without "
            "separators, and with decimal points."
        )
    return bool(with_comma)
