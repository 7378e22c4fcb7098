"""Moving a large all-reduce's bytes without LambdaML: nobody waits for a peer, sums or keeps a result."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import redis
from pymemcache.client.base import Client

from lambdaml.stores import profiles

SEGMENT_BYTES = profiles.REDIS.segment_bytes


def _fill(connection: socket.socket, buffer: bytearray) -> bool:
    return connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL) == len(buffer)


class _Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        buffer = bytearray(SEGMENT_BYTES)
        while _fill(self.request, buffer):
            self.request.sendall(buffer)


@contextmanager
def echo_server() -> Iterator[str]:
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def mover(url: str, rank: int, workers: int, size: int) -> Callable[[], None]:
    """A rank sends ``size`` bytes. From a summing server it gets as many; from a cache, its peers' parts and sums."""
    address = urlsplit(url)
    place = address.hostname, address.port
    if address.scheme == "tcp":
        connection, buffer = socket.create_connection(place), bytearray(SEGMENT_BYTES)

        def echo() -> None:
            for _ in range(size // SEGMENT_BYTES):
                connection.sendall(buffer)
                _fill(connection, buffer)

        return echo
    if address.scheme == "redis":
        client, value = redis.Redis(*place, socket_read_size=256 << 10), bytes(SEGMENT_BYTES)
    else:
        client, value = Client(place, no_delay=True, default_noreply=False), bytes(profiles.memcached(0).segment_bytes)
    keys = [f"bare-{rank}-{index}" for index in range(size // len(value))]
    wanted = (keys * 2)[: 2 * len(keys) * (workers - 1) // workers]

    def through_cache() -> None:
        for key in keys:
            client.set(key, value)
        for key in wanted:
            client.get(key)

    return through_cache
