"""Thrift's transports and protocol, set up alike on both ends."""

import socket
from typing import Any

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TFramedTransport

CHUNK_BYTES = 4 << 20
FRAME_BYTES = 16_000_000  # a chunk, and the keys of a large gang beside it
LONGEST_WAIT = 10.0


class _Socket(TSocket):  # type: ignore[misc]
    def write(self, buff: bytes) -> None:
        self.handle.sendall(buff)  # Thrift's own loop copies what is left after every partial send


def protocol_over(connection: socket.socket, frame_bytes: int = FRAME_BYTES) -> Any:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport = _Socket()
    transport.setHandle(connection)
    # Without fallback=False, a missing C codec would only make everything slow.
    return TBinaryProtocolAccelerated(
        TFramedTransport(transport, frame_bytes),
        fallback=False,
        string_length_limit=frame_bytes,
        container_length_limit=frame_bytes // 8,
    )
