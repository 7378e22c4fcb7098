"""Servers for the benchmarks, all on loopback."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3

from tests.support import servers

ADDED_SECONDS = 0.02


@contextmanager
def s3(*, delayed: bool) -> Iterator[str]:
    """A bucket on MinIO, to which this process and its children are pointed."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(servers.AWS_KEYS)
    with ExitStack() as stack:
        server = stack.enter_context(servers.s3_server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        if delayed:
            command = [
                sys.executable,
                "-m",
                "benchmarks.delay",
                port := servers.free_port(),
                server.port,
                ADDED_SECONDS,
            ]
            server = stack.enter_context(servers.Server(command, port, folder=servers.ROOT))
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        boto3.Session().client("s3").create_bucket(Bucket="bench")
        yield "s3://bench"


@contextmanager
def cache(kind: str) -> Iterator[str]:
    options = ("-m", 2048) if kind == "memcached" else ()
    with getattr(servers, f"{kind}_server")(*options) as server:
        yield f"{kind}://127.0.0.1:{server.port}"
