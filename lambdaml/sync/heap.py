"""Keeping the allocator from slowing large messages down."""

from functools import cache

import numpy as np


@cache
def reuse_large_buffers() -> None:
    """glibc hands freed buffers back to the kernel, and faulting them in again took half of a large round.

    It stops doing so for sizes below that of the largest block freed so far, up to 32 MiB. So we free one.
    """
    np.empty(31 << 20, np.uint8)
