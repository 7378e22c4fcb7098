"""A loopback proxy that holds what clients send for a while: python -m benchmarks.delay PORT UPSTREAM_PORT SECONDS"""

import asyncio
import sys
from contextlib import suppress


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    """Bytes keep their order and their pace, as on a long wire."""
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            if seconds:
                loop.call_later(seconds, writer.write, data)
            else:
                writer.write(data)
    loop.call_later(seconds, writer.close)


async def _serve(port: int, upstream: int, seconds: float) -> None:
    async def connect(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", upstream, limit=1 << 20)
        await asyncio.gather(_pipe(client_reader, writer, seconds), _pipe(reader, client_writer, 0))

    await (await asyncio.start_server(connect, "127.0.0.1", port, backlog=1024, limit=1 << 20)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
