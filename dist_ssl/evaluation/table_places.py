"""The two kinds of place that an embedding folder can be in. Each file is whole or absent."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.errors import UserError
from dist_ssl.files import remove_partial_files, try_lock
from dist_ssl.processes.background import OneAtATime
from dist_ssl.runs.store import Store
from dist_ssl.storage.bucket_folder import BucketFolder, at_once
from dist_ssl.storage.lease import Lease

_LOCK = ".lock"
# Far more than a part's footer takes.
_BYTES_AT_THE_END = 2**17


class OnDisk:
    def __init__(self, path: Path) -> None:
        self._path, self._store = path, Store(path)
        self.get, self.put = self._store.get, self._store.put

    def names(self) -> set[str]:
        return set(self._store.list(""))

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._path.is_file():
            raise UserError(f"{self._path} is a file. Choose an empty folder.")
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / _LOCK).open("ab") as lock:
            if not try_lock(lock.fileno()):
                raise UserError(f"Another embed is writing to {self._path}.")
            remove_partial_files(self._path)
            yield

    def wait(self) -> None:
        pass

    def remove(self, *names: str) -> None:
        for name in names:
            (self._path / name).unlink()

    def count_rows(self, names: Collection[str]) -> int:
        return sum(pq.read_metadata(self._path / it).num_rows for it in names)


class InBucket:
    """A file is sent while the next is computed."""

    def __init__(self, url: str) -> None:
        self._bucket, self._sender = BucketFolder(url), OneAtATime()
        self.get, self.remove, self.wait = self._bucket.get, self._bucket.remove, self._sender.wait

    def names(self) -> set[str]:
        return set(self._bucket.list(deep=False))

    def locked(self) -> Lease:
        return Lease(self._bucket, _LOCK)

    def put(self, name: str, content: bytes) -> None:
        self._sender.start(lambda: self._bucket.put(name, content))

    def count_rows(self, names: Collection[str]) -> int:
        sizes = self._bucket.list(deep=False)

        def count(name: str) -> int:
            end = self._bucket.get_part(name, max(0, sizes[name] - _BYTES_AT_THE_END), sizes[name])
            return pq.read_metadata(pa.BufferReader(end)).num_rows

        return sum(at_once(count, names))
