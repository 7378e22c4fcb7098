"""CSV and its relatives.

Arrow's reader is fast, but it forgives misplaced quotes and knows no line numbers. So it gets only regular text.
Anything else is first rewritten as regular text by the ``csv`` module, which also locates the faults.
"""

import csv
import io
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from lambdaml.data.block import Block
from lambdaml.data.cells import TOTALS
from lambdaml.data.readers.table import TableReader
from lambdaml.data.records import BadQuote, read_records
from lambdaml.data.source import LabelKind, RowFault, Source
from lambdaml.errors import counted

_BLOCK_BYTES = 512 << 10  # Arrow then works within a core's cache. A row must fit in one


class DelimitedReader(TableReader):
    def __init__(self, source: Source, file: int, labels: LabelKind) -> None:
        super().__init__(source, file, labels)
        is_named = source.columns is not None and source.columns.header and source.has_header_row
        self._header = self._names if is_named else None
        delimiter = rf"\x{ord(source.delimiter):02x}"
        cell = rf'("([^"]|"")*"|[^"{delimiter}\r\n]*)'
        self._regular_quotes = rf"\A({cell}[{delimiter}\r\n])*\z"
        self._empty_row = re.compile(rf'\n[{delimiter}" \t]+\n'.encode())
        names = (self._header or [])[:8]
        word = max('"'.join(names).split('"'), key=len).encode()
        self._header_words = word[:1], word  # far quicker to search for
        patterns = (re.escape(name).replace('"', '"+') for name in names)
        self._header_line = re.compile(f'[" ]*{delimiter}[" ]*'.join(patterns).encode())

    def __call__(self, lines: bytes, *, is_last: bool = False) -> tuple[Block, int]:
        """The rows of whole lines, and the number of lines."""
        count = int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))
        if has_header := bool(self._header and self._cells_of(lines[: lines.find(b"\n")]) == self._header):
            lines = lines[lines.find(b"\n") :]  # a blank line in its place keeps the lines' numbers
        has_totals = False
        if is_last and self._source.may_end_in_totals:
            body, _, last = lines.rstrip().rpartition(b"\n")
            if has_totals := bool(TOTALS.fullmatch(next(filter(None, self._cells_of(last)), ""))):
                lines = body + b"\n"
        block = None
        if self._is_regular(lines):
            with suppress(pa.ArrowInvalid, RowFault):
                block = self._read(lines, is_padded=self._source.trailing_delimiter)
        block = block or self._read_by_row(lines)
        block.has_dropped_totals = has_totals
        if self._converter.label is None and block.rows + block.unlabelled + has_header < count:
            block.unlabelled += self._count_blank_lines(lines) - has_header
        return block, count

    def ends_in_quotes(self, lines: bytes) -> bool:
        if self._has_regular_quotes(lines):
            return False
        try:
            for _ in read_records(lines.splitlines(), self._source.delimiter):
                pass
        except BadQuote as bad:
            return bad.is_open
        return False

    def _count_blank_lines(self, lines: bytes) -> int:
        """Those outside quoted cells. Whoever pastes predictions beside the input must hear of them."""
        outside = b"x".join(lines.split(b'"')[::2]) if self._source.has_quotes else lines
        return outside.split(b"\n")[:-1].count(b"")

    def _cells_of(self, line: bytes) -> list[str]:
        try:
            return self._trimmed(next(read_records([line], self._source.delimiter, self._source.has_quotes))[1])
        except BadQuote:
            return []

    def _trimmed(self, cells: list[str]) -> list[str]:
        count = len(self._names)
        return cells[:count] if self._source.trailing_delimiter and not any(cells[count:]) else cells

    def _has_regular_quotes(self, lines: bytes) -> bool:
        if not (self._source.has_quotes and b'"' in lines):
            return True
        offsets = pa.py_buffer(np.array([0, len(lines)], np.int64))
        whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(lines)])
        return bool(pyarrow.compute.match_substring_regex(whole, self._regular_quotes)[0].as_py())

    def _is_regular(self, lines: bytes) -> bool:
        odd = [b"\0", *([b"  ", b"\t", b" \n", b"\n "] if self._source.delimiter == " " else [])]
        if any(each in lines for each in odd):
            return False
        if self._header and all(word in lines for word in self._header_words) and self._header_line.search(lines):
            return False  # a header comes again where files were joined
        # With a label, a row of empty cells is dropped for lacking one.
        has_empty_row = self._converter.label is None and self._empty_row.search(b"\n" + lines)
        return not has_empty_row and self._has_regular_quotes(lines)

    def _read(self, lines: bytes, *, is_padded: bool = False, is_rewritten: bool = False) -> Block:
        converter, count = self._converter, len(self._names)
        strings = {str(place): pa.string() for place in self._places.values()}
        spelt = converter.text.union(self._source.columns.kept if self._source.columns else ())
        numbers = {str(place): pa.float64() for column, place in self._places.items() if column not in spelt}
        padding = {str(count): pa.null()} if is_padded else {}

        def read(types: dict[str, pa.DataType], block_bytes: int) -> pa.Table:
            return pyarrow.csv.read_csv(
                pa.BufferReader(lines or b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=[*map(str, range(count + is_padded))], block_size=block_bytes, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._source.delimiter,
                    quote_char='"' if self._source.has_quotes or is_rewritten else False,
                    newlines_in_values=b'"' in lines,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(converter.gaps),
                    decimal_point="," if self._source.decimal_comma else ".",
                ),
            )

        try:
            # Rewritten text keeps its spelling, since a fault quotes it.
            table = read(strings | padding | ({} if is_rewritten else numbers), max(_BLOCK_BYTES, 100 * count))
        except pa.ArrowInvalid:
            table = read(strings | padding, len(lines) + 1)
        return self._convert({column: table[str(place)] for column, place in self._places.items()}, table.num_rows)

    def _read_by_row(self, lines: bytes) -> Block:
        text, first_lines, fault, empty_rows = io.StringIO(), [], None, 0
        writer = csv.writer(text, delimiter=self._source.delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
        split, count = lines.split(b"\n")[:-1], len(self._names)
        try:
            for line, found in read_records(split, self._source.delimiter, self._source.has_quotes):
                cells = self._trimmed(found)
                is_gap = count == 1 and split[line] == b'""'  # how writers tell a gap from a blank line
                if not (any(cells) or is_gap):
                    empty_rows += len(found) > 1
                elif len(cells) != count:
                    raise RowFault(line, f"it has {counted(len(cells), 'cells')}, not {count}. Correct the row")
                elif b"\0" in split[line]:
                    raise RowFault(line, "it holds a NUL byte. Remove it")
                elif cells != self._header:
                    writer.writerow(cells)
                    first_lines.append(line)
        except RowFault as found_fault:
            if isinstance(found_fault, BadQuote) and found_fault.is_open:
                raise
            fault = found_fault
        try:
            block = self._read(text.getvalue().encode(), is_rewritten=True)
        except RowFault as earlier:
            raise RowFault(first_lines[earlier.line], earlier.problem) from None
        if fault:
            raise fault
        block.unlabelled += empty_rows
        return block
