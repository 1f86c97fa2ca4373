"""A capped folder of copies that all ranks, workers and jobs of a node share.

The folder may be removed at any time. All locks are `flock`s, which a killed process gives up.
There are three kinds of file:

    KEY.shard   A finished copy. It appears by a rename, so it is whole or absent.
    ID.part     A copy that is being written. Its length is the room that it has reserved.
    ID.N.room   Says that copies must leave N bytes free, for a run that writes to this disk.
"""

import errno
import fcntl
import math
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
from dist_ssl.storage import local
from dist_ssl.storage.faults import FileFault

_OURS = re.compile(r"[0-9a-f]{24}\.(shard|part|\d+\.room)")
_SHARE_OF_FREE_DISK = 0.9
_LARGEST_GROWTH = 64 * 2**20


class TryAgain(Failure):
    """Other downloads hold the room, or the folder was removed. Give up ours and start again."""


def cache_folder(settings: Data) -> Path:
    return Path(settings.cache_dir or Path(tempfile.gettempdir(), f"dist-ssl-cache-{os.getuid()}"))


class NodeCache:
    def __init__(self, settings: Data) -> None:
        self.folder = cache_folder(settings)
        self.cap = int(settings.cache_size)
        self._is_default = not settings.cache_dir
        self._make_folders()

    def limit(self) -> int:
        """The bytes that the cache may use: its cap, or less if the disk is fuller."""
        with self._exclusive():
            return self._limit(self._entries())

    def too_small(self, need: int, limit: int | None = None) -> UserError:
        limit = self.limit() if limit is None else limit
        way_out = (
            f"Set data.cache_size={math.ceil(need / 10**6)}MB or more"
            if limit == self.cap
            else "Set data.cache_dir to a larger disk"
        )
        return UserError(
            f"The cache {self.folder} needs {count_bytes(need)} and may use "
            f"{count_bytes(limit)}. {way_out}."
        )

    def open(self, key: str) -> BinaryIO | None:
        """An open copy stays readable even if it is evicted."""
        try:
            file = local.open_file(str(self._path(key)))
        except (OSError, FileFault):
            return None
        with suppress(OSError):
            os.utime(file.fileno())
        return file

    def discard(self, key: str, damaged: BinaryIO) -> None:
        """Remove a copy, unless another process has put a new one in its place."""
        with suppress(TryAgain), self._exclusive():
            if os.path.samestat(self._path(key).stat(), os.fstat(damaged.fileno())):
                self._path(key).unlink()

    def retire(self, key: str) -> None:
        """Mark a copy as no longer needed, so that it is evicted before prefetched ones."""
        with suppress(OSError):
            os.utime(self._path(key), (1, 1))

    @contextmanager
    def download_lock(self, key: str, beat: Callable[[], None]) -> Iterator[None]:
        """Keeps two processes from fetching the same copy. Calls `beat` while it waits."""
        with self._lock_file(key[:3]) as lock:
            while not try_lock(lock.fileno()):
                beat()
                time.sleep(0.05)
            yield

    @contextmanager
    def partial_copy(
        self, expected_size: int, beat: Callable[[], None], beside: "PartialCopy | None" = None
    ) -> Iterator["PartialCopy"]:
        """A new file to write a copy into. `beside` is another one that the caller holds."""
        with self._locked_file("part") as file:
            part = PartialCopy(self, file, expected_size, beat)
            try:
                self.reserve(file, expected_size)
                yield part
            except TryAgain:
                # Waiting is no use if the room is held by the caller's own.
                if beside and (need := part.reserved + beside.reserved) > self.limit():
                    raise self.too_small(2 * need) from None
                raise

    def publish(self, part: "PartialCopy", key: str) -> BinaryIO:
        """Make a partial copy the finished one under `key`, and open it."""
        part.trim()
        with self.own_faults():
            os.fsync(part.file.fileno())
        with self._exclusive():
            os.replace(part.file.name, self._path(key))
            return self._path(key).open("rb")

    def reserve(self, file: BinaryIO, size: int) -> None:
        """Grow `file` to `size`, evicting what is least recently used."""
        with self._exclusive():
            entries = self._entries()
            limit = self._limit(entries)
            if size > limit:
                raise self.too_small(3 * size, limit)
            entries.pop(Path(file.name), None)
            if not _evict(entries, limit - size):
                raise TryAgain
            file.truncate(size)

    @contextmanager
    def room(self, size: int) -> Iterator[None]:
        """Evict until that many bytes of the disk are free, and let no download take them."""
        with self._locked_file(f"{size}.room"):
            with self._exclusive():
                entries = self._entries()
                _evict(entries, self._limit(entries))
            yield

    @contextmanager
    def own_faults(self) -> Iterator[None]:
        """Blame an OSError on the cache's disk, and not on the server or the shard."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise TryAgain(f"The cache {self.folder} was removed while in use.") from None
            raise self._unusable(error.strerror) from None

    def _unusable(self, reason: str | None) -> UserError:
        return UserError(
            f"Cannot use the cache {self.folder}: {reason}. Set data.cache_dir to another folder, "
            "best on a local disk."
        )

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.shard"

    def _make_folders(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            owner = self.folder.lstat().st_uid
            (self.folder / "locks").mkdir(exist_ok=True)
        except OSError as error:
            raise self._unusable(error.strerror) from None
        # Whoever owns the folder could put any images in it.
        if self._is_default and owner != os.getuid():
            raise self._unusable("it belongs to another user")

    def _lock_file(self, name: str) -> BinaryIO:
        self._make_folders()
        with self.own_faults():
            return (self.folder / "locks" / name).open("ab")

    @contextmanager
    def _locked_file(self, ending: str) -> Iterator[BinaryIO]:
        path = self.folder / f"{uuid.uuid4().hex[:24]}.{ending}"
        with self._exclusive():
            file = path.open("w+b")
            try_lock(file.fileno())
        try:
            yield file
        finally:
            with suppress(OSError):
                path.unlink()
            with suppress(OSError):
                file.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keeps other processes from changing the cache."""
        with self._lock_file("accounts") as lock, self.own_faults():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                raise self._unusable(f"its disk has no file locks ({error.strerror})") from None
            yield

    def _entries(self) -> dict[Path, os.stat_result]:
        """The cache's files. Those that a killed process has left are removed."""
        entries = {}
        for entry in os.scandir(self.folder):
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    if entry.name.endswith(".shard") or _is_in_use(entry.path):
                        entries[Path(entry.path)] = entry.stat()
                    else:
                        os.unlink(entry.path)
        return entries

    def _limit(self, entries: dict[Path, os.stat_result]) -> int:
        ours = sum(status.st_blocks * 512 for status in entries.values())
        room = ours + shutil.disk_usage(self.folder).free
        of_runs = sum(int(path.name.split(".")[1]) for path in entries if path.suffix == ".room")
        return max(0, min(self.cap, int(room * _SHARE_OF_FREE_DISK) - of_runs))


class PartialCopy:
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
        with self.cache.own_faults():
            self.file.seek(self.length)
            self.file.write(content)
            self.file.flush()
        self.length = length
        return len(content)

    def trim(self) -> None:
        with self.cache.own_faults():
            self.file.truncate(self.length)
        self.reserved = self.length


def _evict(entries: dict[Path, os.stat_result], limit: int) -> bool:
    """Remove the least recently used copies. Return whether the rest is within the limit."""
    size = sum(status.st_size for status in entries.values())
    for path in sorted(entries, key=lambda path: entries[path].st_mtime):
        if size > limit and path.suffix == ".shard":
            path.unlink(missing_ok=True)
            size -= entries[path].st_size
    return size <= limit


def _is_in_use(path: str) -> bool:
    # On NFS, only a descriptor that is open for writing can take an exclusive lock.
    with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
        return not try_lock(file.fileno())
