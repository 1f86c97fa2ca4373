"""A shard's copy in the node's cache: its unpacked bytes, its sealed index, and that one's size."""

import gzip
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from dist_ssl.data.catalogue import tars
from dist_ssl.data.catalogue.tars import ShardIndex
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import PartialCopy
from dist_ssl.storage.seals import seal, unseal
from dist_ssl.storage.service import BLOCK, Stream

LAYOUT = 4
_GZIP = b"\x1f\x8b"
_LENGTH = struct.Struct("<Q")


def write_tar(source: Stream, copy: PartialCopy, *, compressed: bool) -> None:
    try:
        # A .tar.gz that its server calls "gzip-encoded" has been unpacked on the way.
        packed = compressed and source.peek(2).startswith(_GZIP)
        stream = gzip.GzipFile(fileobj=source, mode="rb") if packed else source
        block = stream.read(BLOCK)
        tars.check_start(block)
        while block:
            copy.write(block)
            block = stream.read(BLOCK)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileFault(f"is cut short or damaged ({error})") from None
    copy.trim()


def write_index(index: ShardIndex, copy: PartialCopy, key: str) -> None:
    sealed = seal(index.to_bytes(), key)
    copy.write(sealed + _LENGTH.pack(len(sealed)))


def read_index(file: BinaryIO, key: str) -> ShardIndex | None:
    """None if the copy's end is damaged."""
    try:
        end = file.seek(-_LENGTH.size, os.SEEK_END)
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        if length > end:
            return None
        file.seek(end - length)
        content = unseal(file.read(length), key)
    except OSError:
        return None
    return ShardIndex.from_bytes(content) if content else None


@dataclass(frozen=True)
class RepairingIndex(ShardIndex):
    """`mend` puts a new copy behind the descriptor, and returns its index."""

    mend: Callable[[], ShardIndex]

    def read(self, descriptor: int, row: int, part: int) -> bytes | None:
        try:
            return super().read(descriptor, row, part)
        except (FileFault, OSError):
            return self.mend().read(descriptor, row, part)
