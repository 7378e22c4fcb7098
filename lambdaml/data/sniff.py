"""Telling a text file's format and dialect from a sample of its lines."""

import csv
import re
from collections import Counter

from lambdaml.data.cells import BYTE_ORDER_MARK, MISSING, to_number, to_text
from lambdaml.data.columns import LABEL_NAMES, Sample
from lambdaml.data.files import Files
from lambdaml.data.source import MAX_LINE_BYTES, DataFile
from lambdaml.errors import InputError

_SAMPLE_BYTES = 32 << 10
_UNREADABLE = {
    b"\x1f\x8b": "is compressed with gzip. Decompress it first",
    b"BZh": "is compressed with bzip2. Decompress it first",
    b"\xfd7zXZ": "is compressed with xz. Decompress it first",
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"PAR1": "is a Parquet file. Save it as CSV",
    b"\xff\xfe": "is UTF-16 text. Save it as UTF-8",
    b"\xfe\xff": "is UTF-16 text. Save it as UTF-8",
}
_PAIR = re.compile(r"(qid|[+-]?\d+):[^:,;]*")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


def read_head(files: Files, file: DataFile) -> bytes:
    """The start of a file: at least three whole lines, if it is text and has them."""
    size = _SAMPLE_BYTES
    while True:
        head = files.read(file, 0, size)
        for magic, problem in _UNREADABLE.items():
            if head.startswith(magic):
                raise InputError(f"{file.url} {problem}.")
        if b"\0" in head[:4096]:
            raise InputError(f"{file.url} is not UTF-8 text or a .npy file. Save it as LIBSVM, CSV or .npy.")
        if size >= min(file.size, MAX_LINE_BYTES) or max(head.count(b"\n"), head.count(b"\r")) > 3:
            return head
        size *= 4


def newline_of(head: bytes) -> str:
    return "\r" if b"\r" in head and b"\n" not in head else "\n"


def whole_lines(data: bytes, *, first: bool, last: bool) -> list[str]:
    """The lines with anything on them, less those that the sample's ends have cut."""
    lines = data.replace(BYTE_ORDER_MARK, b"").splitlines()[0 if first else 1 : None if last else -1]
    return [to_text(line) for line in lines if line.strip()]


def later_lines(files: Files, found: list[DataFile]) -> list[str]:
    """Lines from further in. The start of a file that is sorted by class shows only one class."""
    middle, last = found[len(found) // 2], found[-1]
    spots = {(middle, middle.size // 2), (last, max(0, last.size - _SAMPLE_BYTES))}
    return [
        line
        for file, start in sorted(spots, key=lambda spot: (spot[0].url, spot[1]))
        if file != found[0] or file.size > _SAMPLE_BYTES
        for line in whole_lines(files.read(file, start, start + _SAMPLE_BYTES), first=False, last=False)
    ]


def looks_like_libsvm(lines: list[str]) -> bool:
    rows = [tokens for line in lines[:200] if (tokens := line.partition("#")[0].split()[:20])]
    rows = [tokens for tokens in rows if len(tokens) > 1 or _PAIR.fullmatch(tokens[0])]
    pairs = sum(2 * sum(bool(_PAIR.fullmatch(token)) for token in tokens) >= len(tokens) for tokens in rows)
    return pairs > 0 and 2 * pairs >= len(rows)


def split_line(line: str, delimiter: str) -> list[str]:
    """One line's cells. Raises csv.Error for a quote that is left open."""
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    return [cell.strip() for cell in cells]


def _split_all(lines: list[str], delimiter: str) -> list[list[str]]:
    rows = []
    for line in lines:
        try:
            rows.append(split_line(line, delimiter))
        except csv.Error:
            rows.append([line])  # the worker that reads this line reports it, with its number
    return [row for row in rows if any(row)]


def find_delimiter(name: str, lines: list[str]) -> str:
    # A comma comes after the others because it may be a decimal comma, and a space because it may be padding.
    for delimiter in "\t;|, ":
        counts = Counter(map(len, _split_all(lines[:50], delimiter)))
        if 2 * (counts.total() - counts[1]) > counts.total():
            return delimiter
    if all(to_number(line) is not None for line in lines[1:50]):
        return ","  # one column
    raise InputError(f"Cannot tell the format of {name}. It should be LIBSVM, CSV, TSV or .npy; --format says which.")


def has_trailing_delimiter(lines: list[str], delimiter: str) -> bool:
    return delimiter != " " and all(line.endswith(delimiter) for line in lines)


def sample_table(name: str, lines: list[str], delimiter: str) -> tuple[Sample, bool]:
    """A sample of the table, and whether its numbers have decimal commas."""
    first, *rest = _split_all(lines, delimiter) or [[""]]
    usual = Counter(map(len, rest)).most_common(1)[0][0] if rest else len(first)
    if len(first) != usual and len(rest) > 1:
        raise InputError(
            f"{name}, line 1: it has {len(first)} cells, but most lines have {usual}. Remove any title above "
            "the header, and give every column a name."
        )
    rows = [first, *(row for row in rest if len(row) == len(first))]
    with_comma = [cell for row in rows for cell in row if _DECIMAL_COMMA.fullmatch(cell)] if delimiter != "," else []
    # Semicolons are used where the comma is the decimal point.
    if with_comma and delimiter != ";" and all(map(_THOUSANDS.fullmatch, with_comma)):
        raise InputError(
            f"{name}: the comma in {with_comma[0]!r} may separate thousands or decimals. Save the numbers without "
            "separators, and with decimal points."
        )
    if decimal_comma := bool(with_comma):
        rows = [[c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in row] for row in rows]
    if _is_header(rows[0], rows[1:]):
        return Sample(name, len(first), first, [row for row in rows[1:] if row != rows[0]]), decimal_comma
    return Sample(name, len(first), None, rows), decimal_comma


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    words = [at for at, cell in enumerate(first) if cell not in MISSING and to_number(cell) is None]
    if len(words) == len(first) or any(first[at].casefold() in LABEL_NAMES[:3] for at in words):
        return True
    if any(first[at].casefold() == "y" and rest and to_number(rest[0][at]) is not None for at in words):
        return True
    # pandas numbers the columns of a frame that has no names.
    counted = first[1:] if first[0] == "" else first
    if len(counted) > 2 and counted == [str(at) for at in range(len(counted))]:
        return True
    # A stray word among numbers is a fault to report, not a header to skip.
    over_numbers = [at for at in words if any(to_number(row[at]) is not None for row in rest[:50])]
    return bool(over_numbers) and 2 * len(words) >= len(first)
