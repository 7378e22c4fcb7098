"""Telling by its first bytes how a file is packed, and decompressing it. That is done once, for all workers."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

from lambdaml.data.files import Files
from lambdaml.data.source import DataFile
from lambdaml.errors import InputError

ARCHIVES = ("zip", "old torch")
ARRAYS = ("npy", "idx", *ARCHIVES)

_MAGIC_BYTES = 16
_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", "lzma": rb"\xfd7zXZ\0"}
_KINDS = {
    "npy": rb"\x93NUMPY",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]",
    "zip": rb"PK\x03\x04",
    "old torch": rb"\x80[\x02-\x05]",
    "parquet": rb"PAR1[\x00-\x1f]",
}


def _match(head: bytes, magics: dict[str, bytes]) -> str | None:
    return next((name for name, magic in magics.items() if re.match(magic, head)), None)


class _Guarded(io.RawIOBase):
    """A stream whose library's many errors become one of ours, whoever reads it."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from lzma import LZMAError
        from zipfile import BadZipFile

        try:
            data = self._stream.read(len(buffer))
        except (EOFError, OSError, zlib.error, LZMAError, BadZipFile) as error:
            raise InputError(f"{self._name} is cut off or damaged ({error}). Download or copy it again.") from None
        buffer[: len(data)] = data
        return len(data)


def guarded(stream: IO[bytes], name: str) -> "io.BufferedReader[Any]":
    return io.BufferedReader(_Guarded(stream, name))


def _compression_of(files: Files, file: DataFile) -> str | None:
    return _match(files.read(file, 0, _MAGIC_BYTES), _COMPRESSIONS)


@contextmanager
def opened(files: Files, file: DataFile) -> Iterator[IO[bytes]]:
    """The file's content, decompressed if need be."""
    with files.open(file) as raw:
        if (module := _compression_of(files, file)) is None:
            yield raw
        else:
            with import_module(module).open(raw) as plain:
                yield guarded(plain, file.name)


def kind_of(files: Files, file: DataFile) -> str:
    """``text``, unless its content is of one of the binary kinds."""
    if _match(head := files.read(file, 0, _MAGIC_BYTES), _COMPRESSIONS):
        with opened(files, file) as content:
            head = content.read(_MAGIC_BYTES)
    return _match(head, _KINDS) or "text"


def decompressed(files: Files, file: DataFile) -> DataFile:
    if _compression_of(files, file) is None:
        return file
    with opened(files, file) as content:
        return files.write_staged(file, content)
