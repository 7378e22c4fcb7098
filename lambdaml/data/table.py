"""CSV and its relatives."""

import numpy as np
from numpy.typing import NDArray

from lambdaml.data.block import Block, Labels, RowFault
from lambdaml.data.cells import BYTE_ORDER_MARK, GAPS, MISSING, canonical, looks_like_a_number, shown, to_number
from lambdaml.data.numbers import Positions, Text, parse_numbers
from lambdaml.data.records import MISPLACED_QUOTE, BadQuote, read_records
from lambdaml.data.sample import title_of
from lambdaml.data.sniff import Row
from lambdaml.data.source import LabelKind, Source

_SWAP_POINT_AND_COMMA = bytes.maketrans(b",.", b".,")  # a point beside decimal commas is no number


class TableParser:
    """Tidy lines are cut by array operations, and all others by the csv module. Both ways end in ``_convert``."""

    def __init__(self, source: Source, labels: LabelKind) -> None:
        assert source.columns is not None
        self._source, self._columns, self._kind = source, source.columns, labels
        self._label = None if labels == "none" else source.columns.label
        self._no_label = GAPS if labels == "numbers" else {""} if source.columns.has_literal_labels else MISSING
        features, is_text = np.array(source.columns.features), np.isin(source.columns.features, source.columns.text)
        self._numeric, self._numeric_places = features[~is_text], np.flatnonzero(~is_text)
        self._text = dict(zip(np.flatnonzero(is_text).tolist(), features[is_text].tolist(), strict=True))

    def __call__(self, lines: bytes | memoryview) -> tuple[Block, int]:
        """The rows of whole lines, and the number of lines. A header is skipped wherever it stands."""
        raw = bytes(lines)
        if b"\r" in raw:
            raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        first, _, rest = raw.partition(b"\n")
        skipped = self._is_header(first)
        if block := self._parse_tidy(rest if skipped else raw):
            return block, block.rows + skipped
        return self._parse_by_row(raw), raw.count(b"\n")

    def _is_header(self, line: bytes) -> bool:
        header = self._columns.header
        if header is None:
            return False
        try:
            return (
                self._trimmed(next(read_records([line], self._source.delimiter, self._source.has_quotes))[1]) == header
            )
        except BadQuote:
            return False

    def _parse_tidy(self, raw: bytes) -> Block | None:
        """None unless every line has its cells, unquoted and with no gap."""
        if (
            (b'"' in raw and self._source.has_quotes)
            or b"\0" in raw
            or b"\x1a" in raw
            or (b"\xef" in raw and BYTE_ORDER_MARK in raw)
        ):
            return None
        delimiter, count = self._source.delimiter, self._columns.count
        if delimiter == " " and b"\t" in raw:
            return None
        text = Text(raw.replace(f"{delimiter}\n".encode(), b"\n") if self._source.trailing_delimiter else raw)
        is_break = text.bytes == ord("\n")
        gaps = np.flatnonzero(is_break | (text.bytes == ord(delimiter)))
        rows = int(np.count_nonzero(is_break)) - 1
        if gaps.size != rows * count + 1 or not is_break.take(gaps[::count]).all():
            return None
        if delimiter == " " and (np.diff(gaps) == 1).any():
            return None
        return self._convert(text, gaps, is_tidy=True)

    def _parse_by_row(self, raw: bytes) -> Block:
        rows, fault, unlabelled = list[Row](), None, 0
        lines = raw.split(b"\n")[:-1]
        try:
            for line, found in read_records(lines, self._source.delimiter, self._source.has_quotes):
                if self._columns.count == 1 and lines[line] == b'""':  # how writers tell a gap from a blank line
                    rows.append((line, found))
                    continue
                unlabelled += bool(found) and not any(found) and self._label is None and found != [""]
                if not any(found) or (cells := self._trimmed(found)) == self._columns.header:
                    continue
                if len(cells) != self._columns.count:
                    raise RowFault(line, f"it has {len(cells)} cells, not {self._columns.count}. Correct the row")
                if self._label is not None and cells[self._label] in self._no_label:
                    unlabelled += 1
                else:
                    rows.append((line, cells))
        except BadQuote as bad:
            if bad.is_open:
                raise
            fault = RowFault(bad.line, MISPLACED_QUOTE)
        except RowFault as ragged:
            fault = ragged
        text = Text("".join(["\0".join(cells) + "\0" for _, cells in rows]).encode())
        gaps = np.concatenate(([text.start - 1], np.flatnonzero(text.bytes == 0)))
        block = self._convert(text, gaps, is_tidy=False) if gaps.size == len(rows) * self._columns.count + 1 else None
        if block is None or fault:
            raise self._find_fault(rows) or fault or RowFault(0, "this row or one soon after it cannot be read")
        block.unlabelled = unlabelled
        return block

    def _trimmed(self, cells: list[str]) -> list[str]:
        count = self._columns.count
        return cells[:count] if self._source.trailing_delimiter and not any(cells[count:]) else cells

    def _convert(self, text: Text, gaps: Positions, *, is_tidy: bool) -> Block | None:
        """None if a cell is wrong or, among tidy lines, if one may be an empty row or a header."""
        starts, ends = (each.reshape(-1, self._columns.count) for each in (gaps[:-1] + 1, gaps[1:]))
        numbers = text.translated(_SWAP_POINT_AND_COMMA) if self._source.decimal_comma else text
        spans = starts.take(self._numeric, 1).ravel(), ends.take(self._numeric, 1).ravel()
        if (found := parse_numbers(numbers, *spans, gaps=() if is_tidy else GAPS)) is None:
            return None
        values: NDArray[np.floating] = found.reshape(len(starts), self._numeric.size)
        words = {column: Labels.of_tokens(text, starts[:, column], ends[:, column]) for column in self._text.values()}
        labels = None
        if (label := self._label) is not None and self._kind == "numbers":
            if (targets := parse_numbers(numbers, starts[:, label], ends[:, label])) is None:
                return None
            labels = Labels(targets)
        elif label is not None:
            is_numeric = self._columns.has_numeric_classes
            labels = words[label] = Labels.of_tokens(numbers if is_numeric else text, starts[:, label], ends[:, label])
            if is_numeric and None in map(to_number, labels.spellings):
                return None
        if is_tidy and any(self._is_suspect(column, found.spellings) for column, found in words.items()):
            return None
        if not self._text:
            return Block.dense(values, labels)
        block = Block.dense(np.empty((len(starts), len(self._columns.features)), np.float32), labels)
        block.values[:, self._numeric_places] = values
        for place, column in self._text.items():
            block.values[:, place], block.words[place] = (
                words[column].values,
                [*map(canonical, words[column].spellings)],
            )
        return block

    def _is_suspect(self, column: int, spellings: list[str]) -> bool:
        header = self._columns.header
        return not MISSING.isdisjoint(spellings) or (header is not None and header[column] in spellings)

    def _find_fault(self, rows: list[Row]) -> RowFault | None:
        numeric: list[int] = self._numeric.tolist()
        if self._label is not None and (self._kind == "numbers" or self._columns.has_numeric_classes):
            numeric = sorted([*numeric, self._label])
        for line, cells in rows:
            if any("\0" in cell for cell in cells):
                return RowFault(line, "it holds a NUL byte. Remove it")
            for column in numeric:
                if problem := self._check_number(cells[column], column):
                    return RowFault(line, f"{title_of(self._columns.header, column)} {problem}")
        return None

    def _check_number(self, cell: str, column: int) -> str | None:
        plain = cell.encode().translate(_SWAP_POINT_AND_COMMA).decode() if self._source.decimal_comma else cell
        if to_number(plain) is not None or (cell in GAPS and column != self._label):
            return None
        remedy = "Write it as a plain number" if looks_like_a_number(cell) else "Correct it"
        if column != self._label:
            remedy += ", or name the column with --drop or --categorical"
        elif self._kind == "classes":
            remedy += ", or name the column with --categorical"
        mark = " with a decimal comma" if self._source.decimal_comma else ""
        return f"holds {shown(cell)}, which is not a finite number{mark}. {remedy}"
