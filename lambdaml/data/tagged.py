"""The research prototype's tagged rows: ``tag:score,tag:score v1 v2 ... vD``."""

from msgspec.structs import replace

from lambdaml.data.block import Block
from lambdaml.data.cells import BYTE_ORDER_MARK
from lambdaml.data.files import Files
from lambdaml.data.source import Columns, LabelKind, Source
from lambdaml.data.table import TableParser
from lambdaml.errors import InputError


def _relabel(line: bytes, positive: bytes) -> bytes:
    """The line as a table's row: 1 or 0, and then the values."""
    if not (line := line.replace(BYTE_ORDER_MARK, b"")).strip():
        return b""
    tags, colon, rest = line.rpartition(b":")  # a tag may hold a space, but no value holds a colon
    values = rest.split()[1 if colon else 0 :]
    is_positive = any(tag.partition(b":")[0].strip() == positive for tag in tags.split(b","))
    return b" ".join([b"1" if is_positive else b"0", *values])


def describe_tagged(files: Files, source: Source, positive_tag: str) -> Source:
    from lambdaml.data.text_files import as_plain_text  # which a worker that only parses does without

    source, heads = as_plain_text(files, source)
    rows = (row for head in heads for line in head.splitlines() if (row := _relabel(line, b"")))
    if (count := len(next(rows, b"").split())) < 2:
        raise InputError(f"{source.name} does not begin with a row like 'tag:score 1.5 2'. Mend it, or drop 'pos_tag'.")
    columns = Columns(count=count, label=0, features=list(range(1, count)))
    return replace(source, format="tagged", delimiter=" ", columns=columns, positive_tag=positive_tag)


class TaggedParser(TableParser):
    def __init__(self, source: Source, labels: LabelKind) -> None:
        super().__init__(source, labels)
        self._positive = (source.positive_tag or "").encode()

    def __call__(self, lines: bytes | memoryview) -> tuple[Block, int]:
        return super().__call__(b"\n".join(_relabel(line, self._positive) for line in bytes(lines).split(b"\n")))
