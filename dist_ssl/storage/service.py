"""The interface to one kind of URL. Each call is one try, and `Storage` does the retrying."""

import asyncio
import io
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Self, TypeVar

from fsspec.asyn import get_loop, sync

T = TypeVar("T")
Stream = io.BufferedReader
BLOCK = 4 * 2**20
# A server that sends less than this has stalled.
_LEAST_BYTES_A_SECOND = 1000
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "generation", "oid", "xetHash", "Content-MD5")


class Entry(NamedTuple):
    """A file or a folder on a server. `version` changes with the file, if the server gives one."""

    url: str
    size: int | None = None
    version: str | None = None
    is_folder: bool = False

    @classmethod
    def of(cls, url: str, fields: Mapping[str, Any]) -> Self:
        size = fields.get("size")
        marks = dict.fromkeys(str(fields[name]) for name in _VERSION_FIELDS if fields.get(name))
        version = "-".join([str(size), *marks]) if marks else None
        return cls(url.rstrip("/"), size, version, fields.get("type") == "directory")


class Service(ABC):
    # Its listings give every file with its version, and can include sub-folders.
    lists_fully = True
    # It allows few requests, so we list a folder once and ask about no single file.
    has_tight_quota = False
    # No credentials were found.
    anonymous = False

    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        self.stall_seconds, self.beat = stall_seconds, beat

    @abstractmethod
    def stat(self, url: str) -> Entry: ...

    @abstractmethod
    def entries(self, folder: str, *, deep: bool) -> list[Entry]: ...

    @abstractmethod
    def open(self, url: str) -> AbstractContextManager[Stream]:
        """The whole file from its start, so that the server need not support ranges."""

    @abstractmethod
    def read_part(self, url: str, start: int, stop: int | None) -> bytes: ...

    def wait_for(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run one short exchange on fsspec's thread."""

        async def timed() -> T:
            async with asyncio.timeout(self.stall_seconds):
                return await work()

        self.beat(self.stall_seconds)
        return sync(get_loop(), timed)

    def send(self, content: bytes, request: Callable[[Any], Awaitable[T]]) -> T:
        """Run `request(body)`, which may take as long as the body keeps moving."""
        if len(content) <= _LEAST_BYTES_A_SECOND * self.stall_seconds:
            return self.wait_for(lambda: request(content))

        async def timed() -> T:
            async with asyncio.timeout(self.stall_seconds) as limit:
                loop = asyncio.get_running_loop()

                def extend_timeout() -> None:
                    with suppress(RuntimeError):  # The request has ended.
                        limit.reschedule(loop.time() + self.stall_seconds)

                return await request(
                    _UploadBody(content, lambda: loop.call_soon_threadsafe(extend_timeout))
                )

        return sync(get_loop(), timed)

    def stream(self, read: Callable[[int], Awaitable[bytes]]) -> Stream:
        """`read(most)` gives the bytes that have arrived, or none at the end."""
        return io.BufferedReader(_StallGuard(read, self.stall_seconds, self.beat))


class _UploadBody(io.RawIOBase):
    """Calls `on_read` whenever the client takes more bytes, which shows that the upload moves."""

    def __init__(self, content: bytes, on_read: Callable[[], object]) -> None:
        self._content, self._on_read = io.BytesIO(content), on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._on_read()
        return self._content.readinto(buffer)


class _StallGuard(io.RawIOBase):
    """A download that also times out on a trickle, which a socket's time-out would let pass."""

    def __init__(
        self, read: Callable[[int], Awaitable[bytes]], seconds: float, beat: Callable[[float], None]
    ) -> None:
        self._read, self._seconds, self._beat = read, seconds, beat

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._beat(self._seconds)
        size = 0
        for chunk in sync(get_loop(), self._gather, len(buffer)):
            buffer[size : size + len(chunk)] = chunk
            size += len(chunk)
        return size

    async def _gather(self, most: int) -> list[bytes]:
        """Returns early on a slow line, so that the caller can beat."""
        chunks: list[bytes] = []
        size, begun = 0, time.monotonic()
        while size < most and (not size or time.monotonic() < begun + 0.5):
            goal = min(most, size + _LEAST_BYTES_A_SECOND * self._seconds)
            async with asyncio.timeout(self._seconds):
                while size < goal:
                    if not (chunk := await self._read(most - size)):
                        return chunks
                    chunks.append(chunk)
                    size += len(chunk)
        return chunks
