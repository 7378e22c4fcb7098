"""Telling by its first bytes how a file is packed, and unpacking it. That is done once, for all workers."""

import codecs
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import IO, Any

from lambdaml.data.files import Files
from lambdaml.data.source import DataFile
from lambdaml.errors import InputError

ARCHIVES = ("zip", "old torch")
ARRAYS = ("npy", "idx", *ARCHIVES)

_MAGIC_BYTES = 16
_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", "lzma": rb"\xfd7zXZ\0"}
_ENCODINGS = {"utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-16": rb"\xff\xfe|\xfe\xff"}
_KINDS = {
    "npy": rb"\x93NUMPY",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]",
    "zip": rb"PK\x03\x04",
    "old torch": rb"\x80[\x02-\x05]",
    "parquet": rb"PAR1[\x00-\x08\x0e-\x1f]",
}


def _match(head: bytes, magics: dict[str, bytes]) -> str | None:
    return next((name for name, magic in magics.items() if re.match(magic, head)), None)


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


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
def opened(files: Files, file: DataFile) -> "Iterator[io.BufferedReader[Any]]":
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


def as_text(files: Files, file: DataFile) -> DataFile:
    """The file itself if it is plain text in one byte a character or in UTF-8; else a copy that is."""
    head = files.read(file, 0, _MAGIC_BYTES)
    if _match(head, _KINDS) == "parquet":
        from lambdaml.data.parquet import as_csv

        return files.write_staged(file, io.BufferedReader(_Joined(as_csv(files, file))))
    if not any(_match(head, magics) for magics in (_KINDS, _COMPRESSIONS, _ENCODINGS)):
        return file
    with opened(files, file) as content:
        head = content.peek(_MAGIC_BYTES)
        if _match(head, _KINDS):
            raise InputError(
                f"{file.name} is binary, where text was expected. Decompress it, or name only files of one kind."
            )
        if encoding := _match(head, _ENCODINGS):
            return files.write_staged(file, io.BufferedReader(_Joined(_recoded(content, encoding, file.name))))
        return files.write_staged(file, content)


def _recoded(content: IO[bytes], encoding: str, name: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(iter(partial(content.read, 1 << 20), b""), encoding):
            yield text.encode()
    except UnicodeError:
        raise InputError(
            f"{name} is cut off, or is not the {encoding} text that it claims. Save it as UTF-8."
        ) from None


def decompressed(files: Files, file: DataFile) -> DataFile:
    if _compression_of(files, file) is None:
        return file
    with opened(files, file) as content:
        return files.write_staged(file, content)
