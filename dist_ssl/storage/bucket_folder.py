"""A prefix in a bucket, as a folder of files that are each whole or absent."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PosixPath
from typing import TypeVar, cast

from dist_ssl.config.schema import Data
from dist_ssl.errors import UserError
from dist_ssl.storage.buckets import Bucket
from dist_ssl.storage.faults import Absent, FileFault
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.service import BLOCK

T = TypeVar("T")
_REQUESTS_AT_ONCE = 8


class Copy(PosixPath):
    """A path on this machine that stands for a URL. In a formatted string, it is that URL."""

    @classmethod
    def of(cls, url: str, home: Path | str) -> "Copy":
        return cls(home, url)

    def __format__(self, spec: str) -> str:
        return format(re.sub(r"^.*?/(s3|gs|gcs):/", r"\1://", str(self)), spec)


@contextmanager
def temporary_copy(url: str) -> Iterator[Copy]:
    """Nothing is at the path yet."""
    with tempfile.TemporaryDirectory(prefix="dist-ssl-") as home:
        yield Copy.of(url, home)


def at_once(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """For reads, which spend their time waiting. Writes side by side can stall rclone's server."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, names))


class BucketFolder:
    """Names are paths below `url`, and "" is the object at `url` itself. Each call is tried as
    often as `settings` say, and then raises a Failure. Threads may share one.
    """

    def __init__(self, url: str, settings: Data | None = None) -> None:
        self.url, self.settings = url, settings or Data()
        # Called before each try at a change, and may raise to forbid it.
        self.check_lease: Callable[[], None] = lambda: None
        self._storage = Storage(self.settings)

    def list(self, folder: str = "", *, deep: bool = True) -> dict[str, int]:
        """Sizes by name. Unless it is `deep`, sub-folders are there too, with a / at the end."""
        found = self._read(folder, lambda bucket, url: bucket.entries(url, deep=deep)) or []
        inside = self._url(folder).partition("://")[2] + "/"
        sizes = {}
        for entry in found:
            key = entry.url.partition("://")[2]
            # A key may hold anything, and a name will be a path on this machine.
            if key.startswith(inside) and not {"", ".", ".."} & {*key.split("/")}:
                name = os.path.join(folder, key.removeprefix(inside))
                sizes[name + "/" * entry.is_folder] = entry.size or 0
        return dict(sorted(sizes.items()))

    def get(self, name: str) -> bytes | None:
        def read(bucket: Bucket, url: str) -> bytes:
            with bucket.open(url) as stream:
                return stream.read()

        return self._read(name, read)

    def get_part(self, name: str, start: int, stop: int) -> bytes | None:
        return self._read(name, lambda bucket, url: bucket.read_part(url, start, stop))

    def download(self, name: str, path: Path) -> bool:
        """Return whether it is there."""

        def copy(bucket: Bucket, url: str) -> bool:
            with bucket.open(url) as stream:
                stream.peek()  # One that is absent must leave no file.
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(stream, file, BLOCK)
            return True

        return bool(self._read(name, copy))

    def download_all(self, names: Iterable[str], root: Path) -> None:
        at_once(lambda name: self.download(name, root / name), names)

    def put(self, name: str, content: bytes | str | Path) -> None:
        """A Path stands for what that file holds, which must not change meanwhile."""
        data = content.encode() if isinstance(content, str) else content
        self._change(name, lambda bucket, url: bucket.write(url, data))

    def remove(self, *names: str) -> None:
        for name in names:
            self._change(name, lambda bucket, url: bucket.remove(url))

    def _url(self, name: str) -> str:
        return f"{self.url}/{name}".rstrip("/")

    def _service(self) -> Bucket:
        return cast(Bucket, self._storage.service(self.url))

    def _read(self, name: str, work: Callable[[Bucket, str], T]) -> T | None:
        url = self._url(name)

        def attempt() -> T | None:
            try:
                return work(self._service(), url)
            except FileNotFoundError:
                return None

        try:
            return self._storage.retrying(url, attempt)
        except Absent:
            return None
        except FileFault as fault:
            raise UserError(f"{url} {fault}. Check the URL and your credentials.") from None

    def _change(self, name: str, work: Callable[[Bucket, str], None]) -> None:
        url = self._url(name)

        def attempt() -> None:
            self.check_lease()
            work(self._service(), url)

        try:
            self._storage.retrying(url, attempt, verb="write")
        except Absent:
            raise UserError(f"The bucket of {url} does not exist. Create it first.") from None
        except FileFault as fault:
            words = str(fault).replace("be read", "be written")
            raise UserError(f"{url} {words}. Check the URL and your credentials.") from None
