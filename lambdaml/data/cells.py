"""The meaning of one cell of text. The vectorised parsers must agree with this."""

import re

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL"})
FLOAT32_MAX = 3.4028234663852886e38
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def to_number(cell: str) -> float | None:
    """The cell's value, if it is a decimal number that float32 can hold."""
    cell = cell.strip()
    if len(cell) > 1000 or not _NUMBER.fullmatch(cell):
        return None
    value = float(cell)
    return value if abs(value) <= FLOAT32_MAX else None


def to_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def shown(cell: str) -> str:
    """A cell as a message quotes it."""
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")
