"""A few rows of a table: which is the header, what stands above it, and which columns hold text."""

import re
from dataclasses import dataclass, field

from lambdaml.data.cells import MISSING, holds_text, is_plain_number, looks_like_a_number, to_number
from lambdaml.data.header import Hints, is_header
from lambdaml.data.sniff import Row, usual_width
from lambdaml.errors import InputError, suggest

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_YEARS = range(1900, 2101)


@dataclass(frozen=True)
class Sample:
    name: str
    count: int
    header: list[str] | None
    rows: list[list[str]]
    first_line: int = 0  # below any title
    decimal_comma: bool = False
    is_padded: bool = False  # rows end in empty cells that are no columns
    is_typed: bool = False  # the file itself says which columns are text
    text: frozenset[int] = field(default_factory=frozenset)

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
        return title_of(self.header, column)

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if row[column] not in MISSING]

    def could_hold_classes(self, column: int) -> bool:
        cells = self.cells(column)
        if not 2 <= len(set(cells)) <= max(3, len(cells) // 2):
            return False
        numbers = [number for cell in cells if (number := to_number(cell)) is not None]
        return column in self.text or (all(map(float.is_integer, numbers)) and not set(numbers) <= set(_YEARS))

    def counts_rows(self, column: int) -> bool:
        """Whether a column of numbers looks like an id: by its name and never repeating, or by counting up."""
        cells = self.cells(column)
        if len(cells) < 10 or not all(cell.isdecimal() and len(cell) < 30 for cell in cells):
            return False
        is_named = self.header and re.search(r"(?i:(^|[\W_])(id|index))$|[a-z]I[dD]$", self.header[column])
        first = [int(cell) for cell in cells[:30]]
        return len(set(first)) == len(first) if is_named else first == list(range(first[0], first[0] + len(first)))


def title_of(header: list[str] | None, column: int) -> str:
    return f"column {header[column]!r}" if header and header[column] else f"column {column}"


def take_sample(name: str, head: list[Row], later: list[Row], delimiter: str, hints: Hints, expected: int) -> Sample:
    """``expected`` is the number of columns that the model was trained on, if there is one."""
    width = usual_width([*head, *later])
    body = [cells for _, cells in [*head, *later] if len(cells) == width]
    top = count_title_rows(head, width, body, hints)
    (first_line, first), rest = head[top], [cells for _, cells in [*head[top + 1 :], *later] if len(cells) == width]
    if (has_header := is_header(first, rest, hints)) is None:
        raise InputError(
            f"{name}, line {first_line + 1}: cannot tell whether {', '.join(first[:8])} names the columns or is a row. "
            "Say which, with --header yes or --header no."
        )
    filled = max(_filled_width(row) for row in [first, *rest])
    if not filled <= len(first) or (len(first) < width and not has_header):
        raise InputError(
            f"{name}, line {first_line + 1}: it has {len(first)} cells, but most lines have {width}. "
            "Correct the row; if it is a header, give every column a name."
        )
    if filled > width and rest:
        raise InputError(
            f"{name}, line {first_line + 1}: it has {filled} cells, but most lines have {width}. Correct it."
        )
    # Rows for a model may have nothing in their last columns.
    is_gappy = filled < min(width, len(first), expected) and not has_header
    count = min(width, len(first), expected) if is_gappy else filled
    first, rest = first[:count], [row[:count] for row in rest]
    header = first if has_header else None
    rows = [row for row in rest if row != header] if header else [first, *rest]
    text = frozenset(column for column in range(count) if holds_text([row[column] for row in rows]))
    if decimal_comma := _has_decimal_commas(name, rows, text, delimiter):
        rows = [[cell if at in text else cell.replace(",", ".") for at, cell in enumerate(row)] for row in rows]
    return Sample(
        name, count, header, rows, first_line, decimal_comma, max(width, len(head[top][1])) > count, text=text
    )


def count_title_rows(head: list[Row], width: int, body: list[list[str]], hints: Hints) -> int:
    """Rows at the top that begin with words and are too short or too long for the table.

    They count only above a header or, if each is one cell, above anything. Else they are faults to report.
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
