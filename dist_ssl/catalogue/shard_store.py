"""Opens a shard wherever it lies, as a local tar file with a checked table."""

import gzip
import os
import random
import shutil
import struct
import time
import uuid
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import BinaryIO

from dist_ssl.catalogue import tars
from dist_ssl.catalogue.shards import Shard
from dist_ssl.catalogue.tars import Table
from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.files import digest_of
from dist_ssl.storage import user_cache
from dist_ssl.storage.locations import ShardFault
from dist_ssl.storage.node_cache import Crowded, NodeCache, Part
from dist_ssl.storage.remote import Absent, Storage

# A cached copy is the unpacked tar, then its table, then the table's length.
_LAYOUT = 1
_LENGTH = struct.Struct("<Q")


class ShardStore:
    """Each process has its own. Faults of a shard are raised as ShardFault."""

    def __init__(self, settings: Data) -> None:
        self.settings = settings
        self.storage = Storage(settings)
        self._tables: OrderedDict[tuple[str, str], Table] = OrderedDict()
        self._stamps: dict[str, str] = {}
        self._launch = uuid.uuid4().hex

    @cached_property
    def cache(self) -> NodeCache:
        return NodeCache(self.settings)

    def size_and_stamp(self, url: str) -> tuple[int | None, str]:
        if not is_url(url):
            status = self.storage.retrying(url, lambda: os.stat(url))
            return status.st_size, user_cache.file_stamp(status)
        size, version = self.storage.size_and_version(url)
        # If the server would not tell us of a change, a copy is good for this launch only.
        return size, version or self._launch

    @contextmanager
    def open(self, shard: Shard) -> Iterator[tuple[int, Table]]:
        """Yield a file descriptor and its table."""
        with self._cached(shard) if shard.needs_cache else _open_in_place(shard) as file:
            status = os.fstat(file.fileno())
            version = self._key(shard) if shard.needs_cache else user_cache.file_stamp(status)
            table = self._tables.pop((shard.url, version), None)
            if table is None:
                table = (
                    _stored_table(file) if shard.needs_cache else self._table(shard, file, version)
                )
            self._tables[shard.url, version] = table
            if len(self._tables) > 2 * self.settings.lanes + 2:
                self._tables.popitem(last=False)
            _check(shard, table)
            yield file.fileno(), table

    def retire(self, shard: Shard) -> None:
        if shard.needs_cache:
            self.cache.retire(self._key(shard))

    def _table(self, shard: Shard, file: BinaryIO, stamp: str) -> Table:
        if known := user_cache.recall("table", shard.url, stamp):
            return Table.from_bytes(known)
        table = tars.scan(file, self.storage.beat)
        user_cache.remember(table.to_bytes(), "table", shard.url, stamp)
        return table

    def _key(self, shard: Shard) -> str:
        version = shard.stamp or shard.digest
        if version is None:
            if shard.url not in self._stamps:
                self._stamps[shard.url] = self.size_and_stamp(shard.url)[1]
            version = self._stamps[shard.url]
        # A token may change between launches, but without a digest it may be all that differs.
        return digest_of([_LAYOUT, shard.url if shard.stamp else shard.location, version])

    def _cached(self, shard: Shard) -> BinaryIO:
        key = self._key(shard)
        if file := self.cache.open(key):
            return file
        with self.cache.sole_fetcher(key, self.storage.beat):
            while True:
                try:
                    return self.cache.open(key) or self.storage.retrying(
                        shard.url, lambda: self._fetch(shard, key)
                    )
                except Crowded:
                    self.storage.beat()
                    time.sleep(random.uniform(0.05, 0.5))

    def _fetch(self, shard: Shard, key: str) -> BinaryIO:
        beat = self.storage.beat
        with ExitStack() as stack:
            size = shard.unpacked_size or shard.size or 0
            copy = stack.enter_context(self.cache.part(size, beat))
            if not shard.is_compressed:
                self.storage.download(shard.url, copy)
            elif is_url(shard.url):
                with self.cache.part(shard.size or 0, beat) as packed:
                    self.storage.download(shard.url, packed)
                    packed.trim()
                    _unpack(packed.file, copy)
            else:
                _unpack(stack.enter_context(_open_in_place(shard)), copy)
            copy.trim()
            table = tars.scan(copy.file, beat)
            _check(shard, table)
            encoded = table.to_bytes()
            copy.write(encoded + _LENGTH.pack(len(encoded)))
            return self.cache.publish(copy, key)


def _open_in_place(shard: Shard) -> BinaryIO:
    try:
        return open(shard.url, "rb")
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Absent(f"cannot be opened ({error.strerror})") from None


def _unpack(packed: BinaryIO, copy: Part) -> None:
    packed.seek(0)
    try:
        with gzip.GzipFile(fileobj=packed, mode="rb") as stream:
            shutil.copyfileobj(stream, copy, 2**20)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ShardFault(f"is cut short, damaged or not gzip ({error})") from None


def _stored_table(file: BinaryIO) -> Table:
    file.seek(-_LENGTH.size, os.SEEK_END)
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    file.seek(-_LENGTH.size - length, os.SEEK_END)
    return Table.from_bytes(file.read(length))


def _check(shard: Shard, table: Table) -> None:
    if shard.count is not None and len(table) != shard.count:
        raise ShardFault(f"holds {len(table):,} samples where {shard.count:,} were recorded")
    if shard.digest is not None and table.digest != shard.digest:
        raise ShardFault("is damaged or has changed since it was indexed")
