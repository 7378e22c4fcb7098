"""CSV and its relatives."""

import csv

import numpy as np

from lambdaml.data.block import Block, Labels, RowFault
from lambdaml.data.cells import BYTE_ORDER_MARK, MISSING, shown, to_number, to_text
from lambdaml.data.numbers import Text, parse_numbers
from lambdaml.data.sniff import split_line
from lambdaml.data.source import LabelKind, Source

_SWAP_POINT_AND_COMMA = str.maketrans(",.", ".,")  # a point beside decimal commas is no number


class TableParser:
    def __init__(self, source: Source, labels: LabelKind) -> None:
        assert source.columns is not None
        self._columns = source.columns
        self._features = np.array(source.columns.features)
        self._delimiter = source.delimiter
        self._decimal_comma = source.decimal_comma
        self._trailing_delimiter = source.trailing_delimiter
        self._kind = labels
        self._label = None if labels == "none" else source.columns.label

    def __call__(self, lines: bytes | memoryview) -> tuple[Block, int]:
        """The rows of whole lines, and the number of lines. A header is skipped wherever it stands."""
        raw = bytes(lines)
        if b"\r" in raw:
            raw = raw.replace(b"\r\n", b"\n")
        if self._trailing_delimiter:
            raw = raw.replace(f"{self._delimiter}\n".encode(), b"\n")
        first, _, rest = raw.partition(b"\n")
        skipped = self._columns.header is not None and self._split(first, 0) == self._columns.header
        if block := self._parse_tidy(rest if skipped else raw):
            return block, block.rows + skipped
        return self._parse_by_line(raw), raw.count(b"\n")

    def _parse_tidy(self, raw: bytes) -> Block | None:
        """None unless every line has its cells, unquoted, and every feature is a number."""
        if b'"' in raw or b"\xef" in raw or b"\0" in raw:
            return None
        text = Text(raw)
        numbers = Text(raw.translate(bytes.maketrans(b",.", b".,"))) if self._decimal_comma else text
        is_break = text.bytes == ord("\n")
        gaps = np.flatnonzero(is_break | (text.bytes == ord(self._delimiter)))
        rows, count = int(np.count_nonzero(is_break)) - 1, self._columns.count
        if gaps.size != rows * count + 1 or not is_break.take(gaps[::count]).all():
            return None
        starts, ends = (gaps[:-1] + 1).reshape(rows, count), gaps[1:].reshape(rows, count)
        values = parse_numbers(numbers, starts.take(self._features, 1).ravel(), ends.take(self._features, 1).ravel())
        if values is None:
            return None
        labels = None
        if self._label is not None:
            spans = starts[:, self._label], ends[:, self._label]
            if self._kind == "numbers":
                if (targets := parse_numbers(numbers, *spans)) is None:
                    return None
                labels = Labels(targets)
            else:
                labels = Labels.of_tokens(text, *spans)
                header = self._columns.header
                if MISSING.intersection(labels.spellings) or (header and header[self._label] in labels.spellings):
                    return None
        return Block.dense(values.reshape(rows, self._features.size), labels)

    def _parse_by_line(self, raw: bytes) -> Block:
        rows, words, targets = [], [], []
        for number, line in enumerate(raw.split(b"\n")):
            cells = self._split(line, number)
            if not any(cells) or cells == self._columns.header:
                continue
            if len(cells) != self._columns.count:
                raise RowFault(number, f"it has {len(cells)} cells, not {self._columns.count}. Correct the row")
            rows.append([self._number(cells, column, number) for column in self._columns.features])
            if self._label is None:
                continue
            if cells[self._label] in MISSING:
                raise RowFault(number, f"the label, {self._title(self._label)}, is missing. Remove the row")
            words.append(cells[self._label])
            if self._kind == "numbers":
                targets.append(self._number(cells, self._label, number))
        labels = Labels(np.array(targets)) if self._kind == "numbers" else Labels.of_words(words)
        return Block.dense(np.array(rows).reshape(-1, self._features.size), None if self._label is None else labels)

    def _split(self, line: bytes, number: int) -> list[str]:
        try:
            return split_line(to_text(line.replace(BYTE_ORDER_MARK, b"")), self._delimiter)
        except csv.Error:
            raise RowFault(number, "a quote is misplaced, or a cell holds a line break. Correct the row") from None

    def _number(self, cells: list[str], column: int, line: int) -> float:
        cell = cells[column]
        value = to_number(cell.translate(_SWAP_POINT_AND_COMMA) if self._decimal_comma else cell)
        if value is not None:
            return value
        problem = "has no value" if cell in MISSING else f"holds {shown(cell)}, which is not a finite number"
        remedy = "Correct it" if column == self._label else "Correct it, or leave the column out with --drop"
        raise RowFault(line, f"{self._title(column)} {problem}. {remedy}")

    def _title(self, column: int) -> str:
        return f"column {self._columns.header[column]!r}" if self._columns.header else f"column {column}"
