"""Bytes by key. ``open_store`` picks the back end by URL, and imports only that one."""

from dataclasses import replace
from importlib import import_module

from lambdaml.errors import InputError
from lambdaml.stores.address import Address
from lambdaml.stores.base import DurableStore, Store
from lambdaml.stores.meter import Meter

__all__ = ["Address", "DurableStore", "Meter", "Store", "check_scheme", "open_durable", "open_store"]

_BACK_ENDS = {
    "file": "folder",
    "s3": "s3",
    "redis": "redis",
    "rediss": "redis",
    "memcached": "memcached",
    "dynamodb": "dynamodb",
    "thrift": "thrift",
}


def check_scheme(address: Address) -> None:
    if address.scheme not in _BACK_ENDS:
        known = ", ".join(f"{scheme}://" for scheme in _BACK_ENDS if scheme != "file")
        raise InputError(f"{address} is no kind of store that LambdaML knows. Use a folder or {known}.")


def open_store(url: str, meter: Meter | None = None, password: str | None = None) -> Store:
    address = Address.parse(url)
    if password:
        address = replace(address, password=password)
    check_scheme(address)
    back_end = import_module(f"lambdaml.stores.{_BACK_ENDS[address.scheme]}")
    store: Store = back_end.open_at(address, meter or Meter())
    return store


def open_durable(url: str, meter: Meter | None = None) -> DurableStore:
    """Open a store that keeps what it is given and can list it: a folder or one S3 bucket."""
    address = Address.parse(url)
    if address.scheme not in ("file", "s3") or "," in address.host:
        raise InputError(f"{address} can only be a --channel. Files need a folder or s3://bucket/prefix.")
    store = open_store(url, meter)
    assert isinstance(store, DurableStore)
    return store
