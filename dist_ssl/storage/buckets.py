"""s3:// and gs://. Their clients' own retries are cut short, since Storage does the retrying."""

import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from dist_ssl.errors import missing_extra
from dist_ssl.storage.service import BLOCK, Entry, Service, Stream

# A client that fsspec kept would hold on to old listings and old credentials.
_FRESH = {"skip_instance_cache": True, "use_listings_cache": False}
# An upload that is slower than this has stalled.
_LEAST_BYTES_A_SECOND = 100_000


class Bucket(Service):
    system: Any

    def look(self, url: str) -> Entry:
        return Entry.of(url, self.system.info(url))

    def entries(self, folder: str, *, deep: bool) -> list[Entry]:
        # With a depth, `find` would pass over the folders that it fails to list.
        if deep:
            found = self.system.find(folder, detail=True).values()
        else:
            found = self.system.ls(folder, detail=True)
        scheme = folder.partition("://")[0]
        return [Entry.of(f"{scheme}://{it['name']}", it) for it in found if it["name"][-1] != "/"]

    def read_part(self, url: str, start: int, stop: int) -> bytes:
        return self.wait_for(lambda: self.system._cat_file(url, start=start, end=stop))

    def write(self, url: str, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        seconds = self.stall_seconds + size / _LEAST_BYTES_A_SECOND
        if isinstance(content, Path):
            self.system.put_file(str(content), url, timeout=seconds)
        else:
            self.system.pipe_file(url, content, timeout=seconds)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self.system.rm_file(url, timeout=self.stall_seconds)


class S3(Bucket):
    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        super().__init__(stall_seconds, beat)
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise missing_extra("s3://", "s3") from None
        config = {"connect_timeout": stall_seconds, "read_timeout": stall_seconds}
        client = partial(
            S3FileSystem, config_kwargs={**config, "retries": {"total_max_attempts": 1}}, **_FRESH
        )
        self.system = client()
        self.system.connect()
        if sync(self.system.loop, self.system.session.get_credentials) is None:
            self.system, self.anonymous = client(anon=True), True
        self.system.retries = 1

    def look(self, url: str) -> Entry:
        try:
            return Entry.of(url, self.wait_for(lambda: self.system._info(url)))
        except (FileNotFoundError, TimeoutError):
            raise
        except OSError:
            # Only a GET is told why it is refused.
            with self.open(url) as stream:
                stream.raw.read(1)
            raise

    @contextmanager
    def open(self, url: str) -> Iterator[Stream]:
        file = self.wait_for(lambda: self.system.open_async(url))
        try:
            yield self.stream(file.read)
        finally:
            if file.r is not None:
                self.system.loop.call_soon_threadsafe(file.r.close)


class Google(Bucket):
    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        super().__init__(stall_seconds, beat)
        try:
            from gcsfs import GCSFileSystem
        except ImportError:
            raise missing_extra("gs://", "gcs") from None
        self.system = GCSFileSystem(requests_timeout=4 * stall_seconds, **_FRESH)
        self.anonymous = self.system.credentials.credentials is None
        # Its wrapper retries a refusal for half a minute, and logs a traceback for each error.
        self.system._request = partial(inspect.unwrap(GCSFileSystem._request), self.system)

    @contextmanager
    def open(self, url: str) -> Iterator[Stream]:
        with self.system.open(url, "rb") as file:
            yield io.BufferedReader(file, 4 * BLOCK)
