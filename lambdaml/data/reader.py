"""Blocks from pieces of any format, with download and parsing overlapped."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from lambdaml.data.block import Block
from lambdaml.data.files import Files
from lambdaml.data.pieces import Piece, as_streams, deal
from lambdaml.data.readers import images, npy
from lambdaml.data.readers.libsvm import parse_libsvm
from lambdaml.data.readers.lines import read_text
from lambdaml.data.readers.tagged import relabel
from lambdaml.data.source import LabelKind, LabelRange, RowFault, Schema, Source
from lambdaml.data.streams import clean_lines, encoding_of
from lambdaml.errors import InputError, by_count, counted
from lambdaml.extras import check_installed
from lambdaml.options import load_class

Position: TypeAlias = tuple[int, int]  # a file's number, and a byte or row in it

# The LIBSVM parser's temporary arrays for this much text stay in a core's cache.
_LIBSVM_BLOCK_BYTES = 256 << 10
_MOST_PIECES_AHEAD, _MOST_BYTES_AHEAD = 4, 32 << 20
_TABLE_READERS = {  # they import Arrow, which LIBSVM and arrays do without
    "text": "lambdaml.data.readers.delimited:DelimitedReader",
    "json": "lambdaml.data.readers.json_lines:JsonReader",
    "parquet": "lambdaml.data.readers.parquet:ParquetReader",
}


class Stripe(NamedTuple):
    """Rows that have been fetched. ``parse`` gives their blocks and their number of lines, or raises RowFault."""

    position: Position
    parse: Callable[[], tuple[list[Block], int]]


def table_reader_class(source: Source, file: int) -> Any:
    check_installed("pyarrow", f"Reading {source.name}")
    return load_class(_TABLE_READERS[source.layout_of(file).format])


def read_pieces(files: Files, source: Source, pieces: Sequence[Piece], labels: LabelKind) -> Iterator[Iterator[Stripe]]:
    """The stripes of each piece."""

    @lru_cache(8)
    def reader_of(file: int) -> Any:
        if not (source.is_table or source.format == "tagged"):
            return None
        return table_reader_class(source, file)(source, file, labels)

    def fetch(piece: Piece) -> Iterator[Stripe]:
        if whole_pieces := {"npy": npy, "images": images}.get(source.format):
            yield Stripe((piece.file, piece.start), whole_pieces.fetch(files, source, piece, labels))
            return
        reader = reader_of(piece.file)
        if source.layout_of(piece.file).format == "parquet":
            for start, batch, _ in reader.read(files, piece):
                yield Stripe((piece.file, start), partial(_parse_batch, reader, batch))
            return
        for start, lines, is_last in read_text(files, source, piece, getattr(reader, "ends_in_quotes", _never)):
            yield Stripe((piece.file, start), partial(_parse_text, source, piece.file, reader, labels, lines, is_last))

    # A piece that waits takes memory, a row group several times its size. On this machine there is no latency to hide.
    largest = max((size for layout in source.layouts.values() for _, size in layout.row_groups), default=1)
    depth = 0 if files.is_local(source.files[0]) else min(_MOST_PIECES_AHEAD, _MOST_BYTES_AHEAD // largest)
    return _fetch_ahead(map(fetch, pieces), depth) if depth else map(fetch, pieces)


def _fetch_ahead(pieces: Iterator[Iterator[Stripe]], depth: int) -> Iterator[Iterator[Stripe]]:
    """Fetch the first stripes of the next few pieces while one is parsed."""

    def begin(stripes: Iterator[Stripe]) -> Iterator[Stripe]:
        return chain(list(islice(stripes, 1)), stripes)

    with ThreadPoolExecutor(depth, "lambdaml-read") as pool:
        pending: deque[Future[Iterator[Stripe]]] = deque()
        for stripes in pieces:
            pending.append(pool.submit(begin, stripes))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _never(lines: bytes) -> bool:
    return False


def _parse_batch(reader: Any, batch: Any) -> tuple[list[Block], int]:
    block, rows = reader(batch)
    return [block], rows


def _parse_text(
    source: Source, file: int, reader: Any, labels: LabelKind, lines: bytes, is_last: bool
) -> tuple[list[Block], int]:
    given = source.layout_of(file).encoding
    is_windows = given is None and not lines.isascii() and encoding_of(lines, None) == "cp1252"
    if not (lines := clean_lines(lines, "cp1252" if is_windows else given)):
        return [], 0
    if source.positive_tag is not None:
        lines = b"\n".join(relabel(line, source.positive_tag.encode()) for line in lines.split(b"\n"))
    if reader:
        block, count = reader(lines, is_last=is_last)
        block.has_guessed_encoding, blocks = is_windows, [block]
    else:
        blocks, count = _parse_libsvm(lines, labels, source.label_range)
    is_delimited = reader and source.layout_of(file).format == "text"  # whose reader counts its own
    if labels == "none" and not is_delimited and count > sum(block.rows for block in blocks):
        blocks[0].unlabelled += sum(not line.strip() for line in lines.split(b"\n")[:-1])
    return blocks, count


def _parse_libsvm(lines: bytes, labels: LabelKind, label_range: LabelRange) -> tuple[list[Block], int]:
    blocks, count, start = [], 0, 0
    while start < len(lines):
        stop = lines.find(b"\n", start + _LIBSVM_BLOCK_BYTES) + 1 or len(lines)
        try:
            block, parsed = parse_libsvm(memoryview(lines)[start:stop], labels, label_range)
        except RowFault as fault:
            raise RowFault(count + fault.line, fault.problem) from None
        blocks.append(block)
        count, start = count + parsed, stop
    return blocks, count


def locate(source: Source, file: int, line: int, problem: str) -> InputError:
    """The error for a fault at ``line``, counted from 0 below the file's title."""
    layout = source.layout_of(file)
    has_lines = source.format != "npy" and layout.format != "parquet"
    place = f"line {layout.lines + line + 1}" if has_lines else f"row {line}"
    return InputError(f"{source.files[file].name}, {place}: {problem}.")


def read_all(files: Files, source: Source, labels: LabelKind) -> Iterator[Block]:
    """Every block in order, for a reader that works alone."""
    source, lines = as_streams(source), Counter[int]()
    for (file, _), parse in chain.from_iterable(read_pieces(files, source, deal(source, 1), labels)):
        try:
            blocks, count = parse()
        except RowFault as fault:
            raise locate(source, file, lines[file] + fault.line, fault.problem) from None
        lines[file] += count
        yield from blocks


def base_of(source: Source, schema: Schema) -> int:
    """The index, in this source's blocks, of the model's column 0."""
    return schema.index_base if source.has_own_indices else 0


def check_indices(source: Source, low: int | None, high: int, schema: Schema) -> list[str]:
    """Notes on held-out or new rows that do not have the model's width."""
    if source.is_table:
        return []  # its columns were matched before it was read
    base = base_of(source, schema)
    if low is not None and low < base:
        raise InputError(
            f"{source.name} has a feature with index 0, but the training data counted from 1. Number both alike."
        )
    if high < base + schema.features:
        return []
    return [f"{source.name} has features up to index {high}; those beyond the model's {schema.features} are ignored."]


def has_no_rows(name: str, unlabelled: int, weightless: int) -> InputError:
    if weightless:
        return InputError(f"Every row of {name} has a weight of 0. Give some a weight above 0, or check --weight.")
    return InputError(f"{name} has no rows{' with a label' if unlabelled else ''}. Name a file with rows in it.")


def note_dropped(name: str, rows: int, totals: int, weightless: int, labels: LabelKind) -> list[str]:
    faults = {"a weight of 0": weightless, "only empty cells" if labels == "none" else "no label": rows}
    notes = [
        f"{counted(count, 'rows')} of {name} {by_count(count, 'has', 'have')} {fault}, and "
        f"{by_count(count, 'is', 'are')} dropped."
        for fault, count in faults.items()
        if count
    ]
    if totals:
        place = name if totals == 1 else f"{totals:,} files of {name}"
        notes.append(f"The last row of {place} holds totals, and is left out.")
    return notes
