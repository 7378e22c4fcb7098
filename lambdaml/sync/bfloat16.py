"""Sums that travel as bfloat16, the top half of a float32, behind a few numbers that stay whole."""

from collections.abc import Sequence

import numpy as np

from lambdaml.sync.mailbox import Payload
from lambdaml.sync.patterns import FAN_IN, Array, Merge, as_bytes, fold

_NAN = 0x7FC0


def pack(exact: Array, values: Array) -> Array:
    """Values are rounded to the nearest, and ties to even."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    rounded[np.isnan(single)] = _NAN  # whose rounding could carry into the sign
    return np.concatenate((exact.astype(np.float32).view(np.uint16), rounded), dtype=np.uint16, casting="unsafe")


def unpack(wire: Array, exact: int) -> tuple[Array, Array]:
    return wire[: 2 * exact].view(np.float32), np.left_shift(wire[2 * exact :], 16, dtype=np.uint32).view(np.float32)


def adder(exact: int) -> Merge:
    """Adds in float32, and rounds after each sixteen as a tree must. So every pattern gives the same bits."""

    def add(parts: Sequence[Payload]) -> Payload:
        if len(parts) > FAN_IN:
            return add([add(parts[at : at + FAN_IN]) for at in range(0, len(parts), FAN_IN)])
        heads, bodies = zip(*(unpack(np.frombuffer(part, np.uint16), exact) for part in parts), strict=True)
        return as_bytes(pack(fold(heads, np.add), fold(bodies, np.add)))

    return add
