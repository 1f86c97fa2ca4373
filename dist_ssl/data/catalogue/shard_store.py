"""Opens a shard wherever it lies, as a local file with a checked index."""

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
from dist_ssl.data.catalogue.selection import naming_unfit
from dist_ssl.data.catalogue.shards import Shard, shard_error
from dist_ssl.data.catalogue.tars import ShardIndex
from dist_ssl.files import digest_of
from dist_ssl.storage import local, user_cache
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import NodeCache, PartialCopy, TryAgain
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.service import BLOCK

T = TypeVar("T", bound=ShardIndex | None)


class ShardStore:
    """Each process has its own. Faults of a shard are raised as FileFault.

    A damaged copy in the cache is no such fault: it is fetched again, even in mid-read.
    """

    def __init__(self, settings: Data) -> None:
        self.most_indexes = 2 * settings.lanes + 2
        self.settings = settings
        self.storage = Storage(settings)
        self._indexes: OrderedDict[tuple[str, str], ShardIndex] = OrderedDict()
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
    def open(self, shard: Shard) -> Iterator[tuple[int, ShardIndex]]:
        """Yield a file descriptor and its index."""
        if not shard.needs_cache:
            with local.open_file(shard.url) as source:
                yield source.fileno(), _checked(shard, self._index_in_place(shard, source))
            return
        key = self._key(shard)
        file, index = self._copy(shard, key)

        @cache
        def mend() -> ShardIndex:
            self.cache.discard(key, file)
            self._indexes.pop((shard.url, key), None)
            same = replace(shard, digest=index.digest)
            fresh, fresh_index = self._copy(same, key)
            with fresh:
                os.dup2(fresh.fileno(), file.fileno(), inheritable=False)
            return _checked(same, fresh_index)

        with file:
            yield file.fileno(), copies.RepairingIndex(**vars(_checked(shard, index)), mend=mend)

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[tuple[int, ShardIndex]]:
        """As `open`, with faults worded for the user."""
        try:
            with self.open(shard) as opened:
                yield opened
        except FileFault as fault:
            raise shard_error([(shard, str(fault))], self.settings.skip_shards) from None

    def retire(self, shard: Shard) -> None:
        if shard.needs_cache:
            self.cache.retire(self._key(shard))

    def _held(self, shard: Shard, version: str, load: Callable[[], T]) -> ShardIndex | T:
        """The indexes of the shards in use stay in memory."""
        held = self._indexes.pop((shard.url, version), None)
        index = load() if held is None else held
        if index is not None:
            self._indexes[shard.url, version] = index
        if len(self._indexes) > self.most_indexes:
            self._indexes.popitem(last=False)
        return index

    def _index_in_place(self, shard: Shard, file: BinaryIO) -> ShardIndex:
        version = digest_of([local.stamp(os.fstat(file.fileno())), shard.rules])

        def load() -> ShardIndex:
            if known := user_cache.recall("index", shard.url, version):
                return ShardIndex.from_bytes(known)
            with naming_unfit(shard.location):
                index = tars.scan(file, self.storage.beat, shard.selection)
            user_cache.remember(index.to_bytes(), "index", shard.url, version)
            return index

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

    def _copy(self, shard: Shard, key: str) -> tuple[BinaryIO, ShardIndex]:
        while not (found := self._cached(shard, key)):
            try:
                with self.cache.download_lock(key, self.storage.beat):
                    return self._cached(shard, key) or self.storage.retrying(
                        shard.url, lambda: self._fetch(shard, key)
                    )
            except TryAgain:
                self.storage.beat()
                time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        return found

    def _cached(self, shard: Shard, key: str) -> tuple[BinaryIO, ShardIndex] | None:
        if not (file := self.cache.open(key)):
            return None
        index = self._held(shard, key, lambda: copies.read_index(file, key))
        if index is None:
            with file:
                self.cache.discard(key, file)
            return None
        return file, index

    def _fetch(self, shard: Shard, key: str) -> tuple[BinaryIO, ShardIndex]:
        size = shard.unpacked_size or shard.size or 0
        with self.cache.partial_copy(size, self.storage.beat) as copy, naming_unfit(shard.location):
            index = _checked(shard, self.unpack(shard, copy))
            copies.write_index(index, copy, key)
            return self.cache.publish(copy, key), index

    def unpack(self, shard: Shard, copy: PartialCopy) -> ShardIndex:
        if shard.is_parquet:
            return self._unpack_parquet(shard, copy)
        with self.storage.open(shard.url) as source:
            copies.write_tar(source, copy, compressed=shard.is_compressed)
        with self.cache.own_faults():
            return tars.scan(copy.file, self.storage.beat, shard.selection)

    def _unpack_parquet(self, shard: Shard, copy: PartialCopy) -> ShardIndex:
        from dist_ssl.data.catalogue import parquet  # Late, since pyarrow is slow to import.

        if not is_url(shard.url):
            with local.open_file(shard.url) as source:
                return parquet.unpack(source, copy, shard)
        # Its index is at its end, and a server need not give out parts of a file.
        with self.cache.partial_copy(0, self.storage.beat, beside=copy) as download:
            with self.storage.open(shard.url) as source:
                shutil.copyfileobj(source, download, BLOCK)
            download.trim()
            return parquet.unpack(download.file, copy, shard)


def _checked(shard: Shard, index: ShardIndex) -> ShardIndex:
    if shard.count is not None and len(index) != shard.count:
        if shard.count_is_unverified and shard.digest is None:
            raise FileFault(
                f"holds {len(index):,} samples where {shard.count:,} were counted by another "
                "program. If the shard is sound, run `dist-ssl index` on the data, which counts "
                "again, and then start a new run"
            )
        raise FileFault(f"holds {len(index):,} samples where {shard.count:,} were recorded")
    if shard.digest is not None and index.digest != shard.digest:
        raise FileFault("is damaged or has changed since it was indexed")
    if shard.content is not None and index.content(shard.selection) != shard.content:
        raise FileFault("has other captions or masks than when it was indexed")
    return index
