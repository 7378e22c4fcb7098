"""How much memory a source takes once it is parsed, judged from a sample."""

import re

from lambdaml.data.files import Files
from lambdaml.data.sniff import read_head
from lambdaml.data.source import Source


def parsed_bytes(files: Files, source: Source) -> float:
    if source.arrays:
        cell_bytes = 1 if source.is_bytes else 4
        return sum(
            8 * part.values.shape[0] if part.indptr else part.rows * (cell_bytes * (source.width or 0) + 8)
            for part in source.arrays
        )
    head = read_head(files, max(source.files, key=lambda file: file.size))
    rows = max(1, head.count(source.newline.encode()))
    if source.columns:
        cells = rows * len(source.columns.features)
    else:
        indices = [int(index) for index in re.findall(rb"\s(\d{1,9}):", head)]
        # Dense from a third of the cells on; below that, a value and an index for each entry.
        dense_cells = rows * max(indices, default=0)
        cells = dense_cells if dense_cells <= 3 * len(indices) else 2 * len(indices)
    return 4 * (cells + 2 * rows) * source.size / len(head)
