"""One connection to the parameter server."""

import socket
import ssl
from typing import Any

from lambdaml.rpc.generated import ParameterServer
from lambdaml.rpc.generated.ttypes import Blob
from lambdaml.rpc.wire import CHUNK_BYTES, protocol_over


class Connection:
    def __init__(
        self, host: str, port: int, tls: ssl.SSLContext | None, token: str, timeouts: tuple[float, float]
    ) -> None:
        self._socket = socket.create_connection((host, port), timeouts[0])
        try:
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=host)
            self.calls: Any = ParameterServer.Client(protocol_over(self._socket))
            self.capacity: int = self.calls.login(token)
        except BaseException:
            self.close()
            raise
        self._socket.settimeout(timeouts[1])

    def send(self, data: bytes | memoryview) -> Any:
        """The Blob for the next call, after staging all but the last chunk."""
        view, last = memoryview(data), max(0, len(data) - 1) // CHUNK_BYTES * CHUNK_BYTES
        for start in range(0, last, CHUNK_BYTES):
            self.calls.stage(view[start : start + CHUNK_BYTES])
        return Blob(view[last:], len(data))

    def receive(self, blob: Any) -> bytes:
        chunks, size = [blob.chunk], len(blob.chunk)
        while size < blob.size:
            chunks.append(self.calls.fetch())
            size += len(chunks[-1])
        return b"".join(chunks)

    def close(self) -> None:
        self._socket.close()
