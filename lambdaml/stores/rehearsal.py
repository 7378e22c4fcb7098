"""Stores as a rehearsed worker meets them: a folder stands in for the service, with its latency and its bandwidth."""

import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import PurePath
from typing import IO, Self

import msgspec

from lambdaml.stores.address import Address
from lambdaml.stores.base import KIB, PARALLEL_REQUESTS, REHEARSAL_VARIABLE, DurableStore, Entry, Meter
from lambdaml.stores.folder import FolderStore
from lambdaml.stores.services import SERVICES, Service, service_of

_TURN_BYTES = 128 * KIB  # a transfer sends this much before the next one has its turn
_CACHE_POLL_SECONDS = 0.0005
_MOST_LINKS = 40  # as Linux follows
_LISTED_KEYS = 1000  # in one answer of S3

all_requests = Meter()  # of this process, also those of stores that a user's handler opened


class Network(msgspec.Struct, frozen=True, kw_only=True):
    """What a rehearsal tells each of its processes."""

    folder: str  # holds the stand-ins for channels
    host: str = ""  # the path at which a sandbox finds this machine's root folder
    buckets: tuple[str, ...]  # the folders of this machine that stand in for S3. Other paths are the sandbox's own
    table: dict[str, float]  # of prices, for its latencies and bandwidths
    workers: int

    @classmethod
    def of_this_process(cls) -> Self | None:
        text = os.environ.get(REHEARSAL_VARIABLE)
        return msgspec.json.decode(text, type=cls) if text else None

    def open_channel(self, url: str, meter: Meter) -> "RehearsedStore":
        """No channel needs a server or an account, whatever its URL."""
        service = SERVICES["s3"] if service_of(url).is_local else service_of(url)
        return RehearsedStore(str(Address.parse(url)), open_stand_in(self.folder, url), service, self, meter)

    def stands_in_for_s3(self, address: Address) -> bool:
        return address.scheme == "file" and any(map(PurePath(address.path).is_relative_to, self.buckets))

    def open_bucket(self, path: str, meter: Meter) -> "RehearsedStore":
        return RehearsedStore(path, _HostFolder(path, self.host), SERVICES["s3"], self, meter)


def host_path(path: str) -> str:
    """Where this process finds a path of this machine, whether or not it is in a sandbox."""
    network = Network.of_this_process()
    return _resolve(path, network.host if network else "")


def _resolve(path: str, host: str) -> str:
    """The path below ``host``, without links. The system would look for an absolute link's target in the sandbox."""
    if not host:
        return path
    resolved, names, links = "/", path.split("/"), 0
    while names:
        step = os.path.normpath(os.path.join(resolved, names.pop(0)))
        if links < _MOST_LINKS and os.path.islink(host + step):
            target, links = os.readlink(host + step), links + 1
            names[:0] = target.split("/")
            step = "/" if target.startswith("/") else resolved
        resolved = step
    return host + resolved


class _HostFolder(FolderStore):
    def __init__(self, path: str, host: str) -> None:
        super().__init__(path, Meter())
        self._host = host

    def url_of(self, key: str) -> str:
        return _resolve(super().url_of(key), self._host)


def open_stand_in(folder: str, url: str) -> FolderStore:
    """The folder that holds a rehearsed channel's messages."""
    # A relative path stays as it is, since each rank has its own working folder.
    canonical = os.path.normpath(url) if "://" not in url else str(Address.parse(url)).rstrip("/")
    return FolderStore(f"{host_path(folder)}/channels/{hashlib.sha256(canonical.encode()).hexdigest()[:16]}", Meter())


class _Resource:
    """Something that all threads take turns at: one direction of the network, or the processor."""

    def __init__(self) -> None:
        self._free_at = 0.0
        self._lock = threading.Lock()

    def use(self, since: float, seconds: float, turn: float = math.inf) -> float:
        """Take that many seconds of it, and return when they will be over.

        It is taken in turns, so that concurrent transfers share it evenly, as TCP's do. Each turn follows the last by
        the schedule and not by the clock, so that neither oversleeping nor the folder's own work adds to the time.
        """
        while seconds > 0:
            _sleep_until(since)
            with self._lock:
                since = self._free_at = max(self._free_at, since) + min(seconds, turn)
            seconds -= turn
        return since


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


@cache
def _resources(_process: int) -> tuple[_Resource, _Resource, _Resource]:
    """The uplink, the downlink and the processor. A forked process must not inherit their locks."""
    return _Resource(), _Resource(), _Resource()


class RehearsedStore(DurableStore):
    """Delays and counts each request as the service would. The inner store only keeps the bytes."""

    def __init__(self, url: str, inner: FolderStore, service: Service, network: Network, meter: Meter) -> None:
        self.url = url
        self.profile = replace(service.profile, can_sum=False)  # a folder cannot sum, as the parameter server does
        self._inner, self._service, self._meter = inner, service.name, meter
        self._bills_by_size = service.bills_by_size
        kind, table = "cache" if self.profile.volatile else service.name, network.table
        self._put_seconds, self._get_seconds = table[f"{kind}.put_seconds"], table[f"{kind}.get_seconds"]
        self._cpu_seconds = table[f"{kind}.cpu_seconds"]
        self._bytes_per_second = table["lambda.bytes_per_second"]
        if self.profile.volatile:
            self._bytes_per_second = min(self._bytes_per_second, table["cache.bytes_per_second"] / network.workers)
        self._uplink, self._downlink, self._processor = _resources(os.getpid())

    def put_many(self, items: Mapping[str, bytes]) -> None:
        self.put_with_header(b"", items)

    def put_with_header(self, header: bytes, payloads: Mapping[str, bytes | memoryview]) -> None:
        began = time.monotonic()
        with self._inner.writing(header, payloads):
            self._upload([len(header) + len(payload) for payload in payloads.values()], began)

    def put_if_absent(self, key: str, value: bytes) -> bool:
        self._upload([len(value)], time.monotonic())
        return self._inner.put_if_absent(key, value)

    def compare_and_swap(self, key: str, version: str, value: bytes) -> bool:
        self._upload([len(value)], time.monotonic())
        return self._inner.compare_and_swap(key, version, value)

    def put_stream(self, key: str, content: IO[bytes]) -> Entry:
        began, entry = time.monotonic(), self._inner.put_stream(key, content)
        self._upload([entry.size], began)
        return entry

    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        return self._download(len(keys), lambda: self._inner.get_many(keys))

    def wait(self, keys: Sequence[str], timeout: float, waited: float = 0.0) -> dict[str, bytes]:
        if not self.profile.volatile:
            return super().wait(keys, timeout, waited)
        deadline, missing = time.monotonic() + timeout, list(keys)
        # A cache answers as soon as it has the values.
        while (missing := [key for key in missing if not self._inner.stat(key)]) and time.monotonic() < deadline:
            time.sleep(_CACHE_POLL_SECONDS)
        return self.get_many(keys)

    def get_versioned(self, key: str) -> tuple[bytes, str] | None:
        answered = self._round_trips("get", 1, self._get_seconds)
        found = self._inner.get_versioned(key)
        self._receive([len(found[0])] if found else [], answered)
        return found

    def read_range(self, key: str, start: int, stop: int, version: str) -> bytes:
        return self._download(1, lambda: {key: self._inner.read_range(key, start, stop, version)})[key]

    def stat(self, key: str) -> Entry | None:
        self._round_trips("get", 1, self._get_seconds)
        return self._inner.stat(key)

    def delete(self, keys: Sequence[str]) -> None:
        began = time.monotonic()
        self._inner.delete(keys)
        self._round_trips("delete", math.ceil(len(keys) / _LISTED_KEYS), self._put_seconds, began)

    def entries(self, folder: str) -> list[Entry]:
        found = self._inner.entries(folder)
        for _ in range(1 + len(found) // _LISTED_KEYS):
            self._round_trips("list", 1, self._get_seconds)
        return found

    def folders(self, folder: str) -> list[str]:
        self._round_trips("list", 1, self._get_seconds)
        return self._inner.folders(folder)

    def close(self) -> None:
        """Nothing stays open."""

    def _upload(self, sizes: list[int], began: float) -> None:
        self._round_trips("put", len(sizes), self._put_seconds, self._transfer(self._uplink, sizes, began))
        self._count("bytes_written", sum(sizes))
        if self._bills_by_size:  # deleting an item is billed by its size as well
            self._count("write_units", sum(2 * math.ceil((size + 1) / KIB) for size in sizes))

    def _download(self, requests: int, read: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
        answered = self._round_trips("get", requests, self._get_seconds)
        found = read()
        self._receive([len(value) for value in found.values()], answered)
        return found

    def _receive(self, sizes: list[int], began: float) -> None:
        _sleep_until(self._transfer(self._downlink, sizes, began))
        self._count("bytes_read", sum(sizes))
        if self._bills_by_size:
            self._count("read_units", sum(size // (4 * KIB) for size in sizes))

    def _round_trips(self, verb: str, requests: int, seconds: float, began: float | None = None) -> float:
        """Wait for the answers, and return when they were due."""
        began = time.monotonic() if began is None else began
        sent = self._processor.use(began, requests * self._cpu_seconds)
        _sleep_until(answered := sent + math.ceil(requests / PARALLEL_REQUESTS) * seconds)
        self._count(verb, requests)
        if self._bills_by_size and verb == "get":
            self._count("read_units", requests)
        return answered

    def _transfer(self, link: _Resource, sizes: list[int], began: float) -> float:
        turn = min(len(sizes), PARALLEL_REQUESTS) * _TURN_BYTES / self._bytes_per_second
        return link.use(began, sum(sizes) / self._bytes_per_second, turn)

    def _count(self, what: str, amount: int) -> None:
        if amount:
            for meter in (self._meter, all_requests):
                meter.add(self._service, what, amount)
