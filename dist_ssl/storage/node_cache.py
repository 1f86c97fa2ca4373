"""A capped folder of shard copies that all ranks, workers and jobs of a node share.

A copy appears by a rename, so it is whole or absent. All locks are `flock`s, which a killed
process gives up. A download's file is as long as the room that it has reserved.
"""

import fcntl
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dist_ssl.config.schema import Data
from dist_ssl.console import count_bytes
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import try_lock

_OURS = re.compile(r"[0-9a-f]{24}\.(shard|part)")
_SHARE_OF_FREE_DISK = 0.9
_LARGEST_GROWTH = 64 * 2**20


class Crowded(Failure):
    """Other downloads hold the room. Give up ours and try again."""


class NodeCache:
    def __init__(self, settings: Data) -> None:
        default = Path(tempfile.gettempdir(), f"dist-ssl-cache-{os.getuid()}")
        self.folder = Path(settings.cache_dir or default)
        self.cap = int(settings.cache_size)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / "locks").mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot use the shard cache {self.folder}: {error.strerror}. Set data.cache_dir."
            ) from None
        # Whoever owns the folder could put any images in it.
        if not settings.cache_dir and self.folder.lstat().st_uid != os.getuid():
            raise UserError(f"{self.folder} belongs to another user. Set data.cache_dir.")

    def limit(self) -> int:
        return self._limit(self._entries())

    def too_small(self, need: int) -> UserError:
        limit = self.limit()
        way_out = (
            f"Set data.cache_size={-(-need // 10**6)}MB or more"
            if limit == self.cap
            else "Set data.cache_dir to a larger disk"
        )
        return UserError(
            f"The shard cache {self.folder} needs {count_bytes(need)} and may use "
            f"{count_bytes(limit)}. {way_out}."
        )

    def open(self, key: str) -> BinaryIO | None:
        """An open copy stays readable even if it is evicted."""
        try:
            file = self._path(key).open("rb")
        except FileNotFoundError:
            return None
        with suppress(PermissionError):
            os.utime(file.fileno())
        return file

    def retire(self, key: str) -> None:
        """Make a copy the first to go, ahead of those that were fetched early and wait."""
        with suppress(OSError):
            os.utime(self._path(key), (1, 1))

    @contextmanager
    def sole_fetcher(self, key: str, beat: Callable[[], None]) -> Iterator[None]:
        with (self.folder / "locks" / key[:3]).open("a") as lock:
            while not try_lock(lock.fileno()):
                beat()
                time.sleep(0.05)
            yield

    @contextmanager
    def part(self, expected_size: int, beat: Callable[[], None]) -> Iterator["Part"]:
        path = self.folder / f"{uuid.uuid4().hex[:24]}.part"
        with self._accounts():
            file = path.open("w+b")
            try_lock(file.fileno())
        with file:
            try:
                self.reserve(file, expected_size)
                yield Part(self, file, expected_size, beat)
            finally:
                path.unlink(missing_ok=True)

    def publish(self, part: "Part", key: str) -> BinaryIO:
        part.trim()
        os.fsync(part.file.fileno())
        reader = open(part.file.name, "rb")  # noqa: SIM115
        with self._accounts():
            os.replace(part.file.name, self._path(key))
        return reader

    def reserve(self, file: BinaryIO, size: int) -> None:
        """Grow `file` to `size`, evicting what is least recently used."""
        with self._accounts():
            entries = self._entries()
            limit = self._limit(entries)
            if size > limit:
                raise self.too_small(3 * size)
            entries.pop(Path(file.name), None)
            excess = size + sum(status.st_size for status in entries.values()) - limit
            for path in sorted(
                entries, key=lambda it: (it.suffix != ".part", entries[it].st_mtime)
            ):
                if (excess > 0 or path.suffix == ".part") and _remove_unless_in_progress(path):
                    excess -= entries[path].st_size
            if excess > 0:
                raise Crowded
            file.truncate(size)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.shard"

    @contextmanager
    def _accounts(self) -> Iterator[None]:
        with (self.folder / "locks" / "accounts").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _entries(self) -> dict[Path, os.stat_result]:
        entries = {}
        for entry in os.scandir(self.folder):
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    entries[Path(entry.path)] = entry.stat()
        return entries

    def _limit(self, entries: dict[Path, os.stat_result]) -> int:
        ours = sum(status.st_blocks * 512 for status in entries.values())
        room = ours + shutil.disk_usage(self.folder).free
        return min(self.cap, int(room * _SHARE_OF_FREE_DISK))


class Part:
    """A file in the cache that reserves room before each write."""

    def __init__(
        self, cache: NodeCache, file: BinaryIO, reserved: int, beat: Callable[[], None]
    ) -> None:
        self.cache, self.file, self.reserved, self.beat = cache, file, reserved, beat
        self.length = 0

    def write(self, content: bytes) -> int:
        self.beat()
        if (length := self.length + len(content)) > self.reserved:
            self.reserved = length + min(_LARGEST_GROWTH, length // 16)
            self.cache.reserve(self.file, self.reserved)
        self.file.seek(self.length)
        self.length = length
        return self.file.write(content)

    def trim(self) -> None:
        self.file.truncate(self.length)
        self.reserved = self.length

    # fsspec takes an object for a file only if it has these too.
    def read(self, size: int = -1) -> bytes:
        return self.file.read(size)

    def tell(self) -> int:
        return self.length

    def close(self) -> None:
        pass


def _remove_unless_in_progress(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if path.suffix == ".part" and not try_lock(file.fileno()):
            return False
        path.unlink()
    return True
