"""http:// and https://."""

import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import ClientError, ClientResponse, ClientTimeout
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from dist_ssl.storage.faults import FileFault, HttpError
from dist_ssl.storage.service import BLOCK, Entry, Service, Stream


class Web(Service):
    lists_fully = False

    def __init__(self, stall_seconds: float, beat: Callable[[float], None], **client: Any) -> None:
        super().__init__(stall_seconds, beat)
        client |= {
            "timeout": ClientTimeout(total=None),
            "trust_env": True,
            "requote_redirect_url": False,
            "auto_decompress": False,
            "headers": {"Accept-Encoding": "identity"},
            "read_bufsize": BLOCK // 2,
        }
        self._fs = HTTPFileSystem(client_kwargs=client, skip_instance_cache=True)
        self._session = self.wait_for(self._fs.set_session)

    def stat(self, url: str) -> Entry:
        # A URL that is signed for GET refuses HEAD, and only a GET is told why it is refused.
        with suppress(HttpError, ClientError):
            if (entry := self._stat(url, "HEAD")).size is not None:
                return entry
        return self._stat(url, "GET")

    def entries(self, folder: str, *, deep: bool) -> list[Entry]:
        """The links on the folder's page."""
        links = self.wait_for(lambda: self._fs._ls(f"{folder}/"))
        return [Entry.of(link["name"], link) for link in links]

    @contextmanager
    def open(self, url: str) -> Iterator[Stream]:
        with self.request(url) as response:
            yield self.body(response)

    def read_part(self, url: str, start: int, stop: int | None) -> bytes:
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}
        with self.request(url, headers=wanted) as response:
            if response.status != 206 and (start or stop != response.content_length):
                raise FileFault("is on a server that takes no range requests. Download it")
            return self.wait_for(response.read)

    def body(self, response: ClientResponse) -> Stream:
        """The answer's content, unpacked if the server has compressed it."""
        stream = self.stream(response.content.read)
        if response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip"):
            return io.BufferedReader(gzip.GzipFile(fileobj=stream, mode="rb"))
        return stream

    @contextmanager
    def request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None
    ) -> Iterator[ClientResponse]:
        # A signed URL must go out letter for letter.
        address = URL(url, encoded="?" in url)
        response = self.wait_for(lambda: self._session.request(method, address, headers=headers))
        try:
            if response.status >= 400:
                body = self.stream(response.content.read).raw.read(4096)
                raise HttpError(response.status, response.headers, body or b"")
            yield response
        finally:
            self._fs.loop.call_soon_threadsafe(response.release)

    def _stat(self, url: str, method: str) -> Entry:
        with self.request(url, method) as response:
            headers: Any = response.headers.copy()
            plain = headers.get("Content-Encoding", "") in ("", "identity")
            headers["size"] = response.content_length if plain else None
            return Entry.of(url, headers)
