"""Opens a shard wherever it lies, as a local file with a checked table."""

import os
import random
import shutil
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import BinaryIO, TypeVar

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue import copies, tars
from dist_ssl.data.catalogue.selection import Unfit
from dist_ssl.data.catalogue.shards import Shard, shard_error
from dist_ssl.data.catalogue.tars import Table
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.storage import local, user_cache
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import NodeCache, Part, TryAgain
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.service import BLOCK

T = TypeVar("T", bound=Table | None)


class ShardStore:
    """Each process has its own. Faults of a shard are raised as FileFault.

    A damaged copy in the cache is no such fault: it is fetched again, even in mid-read.
    """

    def __init__(self, settings: Data) -> None:
        self.most_tables = 2 * settings.lanes + 2
        self.settings = settings
        self.storage = Storage(settings)
        self._tables: OrderedDict[tuple[str, str], Table] = OrderedDict()
        self._stamps: dict[str, str] = {}
        self._launch = uuid.uuid4().hex

    @cached_property
    def cache(self) -> NodeCache:
        return NodeCache(self.settings)

    def size_and_stamp(self, url: str) -> tuple[int | None, str]:
        size, version = self.storage.size_and_version(url)
        # If the server would not tell us of a change, a copy is good for this launch only.
        return size, version or self._launch

    @contextmanager
    def open(self, shard: Shard) -> Iterator[tuple[int, Table]]:
        """Yield a file descriptor and its table."""
        if not shard.needs_cache:
            with local.open_file(shard.url) as source:
                yield source.fileno(), _checked(shard, self._table_in_place(shard, source))
            return
        key = self._key(shard)
        file, table = self._copy(shard, key)

        @cache
        def mend() -> Table:
            self.cache.discard(key, file)
            self._tables.pop((shard.url, key), None)
            same = replace(shard, digest=table.digest)
            fresh, fresh_table = self._copy(same, key)
            with fresh:
                os.dup2(fresh.fileno(), file.fileno(), inheritable=False)
            return _checked(same, fresh_table)

        with file:
            yield file.fileno(), copies.MendingTable(**vars(_checked(shard, table)), mend=mend)

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[tuple[int, Table]]:
        """As `open`, with faults worded for the user."""
        try:
            with self.open(shard) as opened:
                yield opened
        except FileFault as fault:
            raise shard_error([(shard, str(fault))], self.settings.skip_shards) from None

    def retire(self, shard: Shard) -> None:
        if shard.needs_cache:
            self.cache.retire(self._key(shard))

    def _held(self, shard: Shard, version: str, load: Callable[[], T]) -> Table | T:
        """The tables of the shards in use stay in memory."""
        held = self._tables.pop((shard.url, version), None)
        table = load() if held is None else held
        if table is not None:
            self._tables[shard.url, version] = table
        if len(self._tables) > self.most_tables:
            self._tables.popitem(last=False)
        return table

    def _table_in_place(self, shard: Shard, file: BinaryIO) -> Table:
        version = digest_of([local.stamp(os.fstat(file.fileno())), shard.rules])

        def load() -> Table:
            if known := user_cache.recall("table", shard.url, version):
                return Table.from_bytes(known)
            with _naming(shard):
                table = tars.scan(file, self.storage.beat, shard.selection)
            user_cache.remember(table.to_bytes(), "table", shard.url, version)
            return table

        return self._held(shard, version, load)

    def _key(self, shard: Shard) -> str:
        version = shard.stamp or shard.digest
        if version is None:
            if shard.url not in self._stamps:
                self._stamps[shard.url] = self.size_and_stamp(shard.url)[1]
            version = self._stamps[shard.url]
        # A token may change between launches, but without a digest it may be all that differs.
        place = shard.url if shard.stamp else shard.location
        return digest_of([copies.LAYOUT, place, version, shard.rules])

    def _copy(self, shard: Shard, key: str) -> tuple[BinaryIO, Table]:
        while not (found := self._cached(shard, key)):
            try:
                with self.cache.sole_fetcher(key, self.storage.beat):
                    return self._cached(shard, key) or self.storage.retrying(
                        shard.url, lambda: self._fetch(shard, key)
                    )
            except TryAgain:
                self.storage.beat()
                time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        return found

    def _cached(self, shard: Shard, key: str) -> tuple[BinaryIO, Table] | None:
        if not (file := self.cache.open(key)):
            return None
        table = self._held(shard, key, lambda: copies.read_table(file, key))
        if table is None:
            with file:
                self.cache.discard(key, file)
            return None
        return file, table

    def _fetch(self, shard: Shard, key: str) -> tuple[BinaryIO, Table]:
        size = shard.unpacked_size or shard.size or 0
        with self.cache.part(size, self.storage.beat) as copy, _naming(shard):
            table = _checked(shard, self.unpack(shard, copy))
            copies.write_table(table, copy, key)
            return self.cache.publish(copy, key), table

    def unpack(self, shard: Shard, copy: Part) -> Table:
        if shard.is_parquet:
            return self._unpack_parquet(shard, copy)
        with self.storage.open(shard.url) as source:
            copies.write_tar(source, copy, compressed=shard.is_compressed)
        with self.cache.own_faults():
            return tars.scan(copy.file, self.storage.beat, shard.selection)

    def _unpack_parquet(self, shard: Shard, copy: Part) -> Table:
        from dist_ssl.data.catalogue import parquet  # Late, since pyarrow is slow to import.

        if not is_url(shard.url):
            with local.open_file(shard.url) as source:
                return parquet.unpack(source, copy, shard)
        # Its index is at its end, and a server need not give out parts of a file.
        with self.cache.part(0, self.storage.beat, beside=copy) as download:
            with self.storage.open(shard.url) as source:
                shutil.copyfileobj(source, download, BLOCK)
            download.trim()
            return parquet.unpack(download.file, copy, shard)


@contextmanager
def _naming(shard: Shard) -> Iterator[None]:
    try:
        yield
    except Unfit as words:
        raise UserError(f"{shard.location} {words}") from None


def _checked(shard: Shard, table: Table) -> Table:
    if shard.count is not None and len(table) != shard.count:
        if shard.count_is_hearsay and shard.digest is None:
            raise FileFault(
                f"holds {len(table):,} samples where {shard.count:,} were counted by another "
                "program. If the shard is sound, run `dist-ssl index` on the data, which counts "
                "again, and then start a new run"
            )
        raise FileFault(f"holds {len(table):,} samples where {shard.count:,} were recorded")
    if shard.digest is not None and table.digest != shard.digest:
        raise FileFault("is damaged or has changed since it was indexed")
    if shard.content is not None and table.content(shard.selection) != shard.content:
        raise FileFault("has other captions or masks than when it was indexed")
    return table
