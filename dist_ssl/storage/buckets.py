"""s3:// and gs://. Their clients' own retries are cut short, since Storage does the retrying."""

import inspect
import json
import mimetypes
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from fsspec.asyn import sync

from dist_ssl.errors import missing_extra
from dist_ssl.storage.faults import HttpError, Transient
from dist_ssl.storage.service import Entry, Service, Stream

# A client that fsspec kept would hold on to old listings and old credentials.
_FRESH = {"skip_instance_cache": True, "use_listings_cache": False}


class UploadPart(NamedTuple):
    """One part of an upload that is too large for one request."""

    upload: str
    number: int  # From 1.
    start: int
    whole_size: int
    content: bytes


class Bucket(Service):
    """A service that can also be written to. Large files take S3's steps of a multipart upload."""

    fs: Any  # The client, an fsspec file system.
    parts_at_once: int

    def stat(self, url: str) -> Entry:
        return Entry.of(url, self.wait_for(lambda: self.fs._info(url)))

    def entries(self, folder: str, *, deep: bool) -> list[Entry]:
        # With a depth, `find` would pass over the folders that it fails to list.
        if deep:
            found = self.fs.find(folder, detail=True).values()
        else:
            found = self.fs.ls(folder, detail=True)
        scheme = folder.partition("://")[0]
        return [
            Entry.of(f"{scheme}://{fields['name']}", fields)
            for fields in found
            if fields["name"][-1] != "/"
        ]

    def read_part(self, url: str, start: int, stop: int | None) -> bytes:
        return self.wait_for(lambda: self.fs._cat_file(url, start=start, end=stop))

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self.wait_for(lambda: self.fs._rm_file(url))

    @abstractmethod
    def write(self, url: str, content: bytes) -> None: ...

    @abstractmethod
    def begin_parts(self, url: str) -> str:
        """Return the upload's ID."""

    @abstractmethod
    def write_part(self, url: str, part: UploadPart) -> Any:
        """Return a receipt for `end_parts`."""

    def end_parts(self, url: str, upload: str, receipts: list[Any]) -> None:
        """Complete the upload. Google does that by itself, at the last part."""

    def abort_parts(self, url: str, upload: str) -> None:
        """Delete the parts of an unfinished upload, which S3 would bill."""


class S3(Bucket):
    parts_at_once = 8

    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        super().__init__(stall_seconds, beat)
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise missing_extra("s3://", "s3") from None
        config = {
            "connect_timeout": stall_seconds,
            "read_timeout": stall_seconds,
            "max_pool_connections": 32,
            "retries": {"total_max_attempts": 1},
        }
        client = partial(S3FileSystem, config_kwargs=config, **_FRESH)
        self.fs = client()
        meta = self.fs.connect().meta
        if sync(self.fs.loop, self.fs.session.get_credentials) is None:
            self.fs, self.anonymous = client(anon=True), True
            meta = self.fs.connect().meta
        self.fs.retries = 1
        if ".amazonaws." not in meta.endpoint_url:
            # Some releases of Ceph refuse the checksum that would trail an upload over HTTPS.
            meta.config.request_checksum_calculation = "when_required"
            # rclone answers a request for a range with the checksum of the whole file.
            meta.config.response_checksum_validation = "when_required"

    def stat(self, url: str) -> Entry:
        try:
            return super().stat(url)
        except (FileNotFoundError, TimeoutError):
            raise
        except OSError:
            # Only a GET is told why it is refused.
            with self.open(url) as stream:
                stream.raw.read(1)
            raise

    @contextmanager
    def open(self, url: str) -> Iterator[Stream]:
        file = self.wait_for(lambda: self.fs.open_async(url))
        try:
            yield self.stream(file.read)
        finally:
            if file.r is not None:
                self.fs.loop.call_soon_threadsafe(file.r.close)

    def write(self, url: str, content: bytes) -> None:
        put = partial(self._call, "put_object", url, ContentType=_media_type(url))
        self.send(content, lambda body: put(Body=body))

    def begin_parts(self, url: str) -> str:
        begin = partial(self._call, "create_multipart_upload", url, ContentType=_media_type(url))
        return self.wait_for(begin)["UploadId"]

    def write_part(self, url: str, part: UploadPart) -> Any:
        put = partial(self._call, "upload_part", url, UploadId=part.upload, PartNumber=part.number)
        answer = self.send(part.content, lambda body: put(Body=body))
        return {"PartNumber": part.number, "ETag": answer["ETag"]}

    def end_parts(self, url: str, upload: str, receipts: list[Any]) -> None:
        # This can take minutes, in which the server sends spaces. So only silence times out.
        parts = {"UploadId": upload, "MultipartUpload": {"Parts": receipts}}
        sync(self.fs.loop, self._call, "complete_multipart_upload", url, **parts)

    def abort_parts(self, url: str, upload: str) -> None:
        self.wait_for(partial(self._call, "abort_multipart_upload", url, UploadId=upload))

    async def _call(self, operation: str, url: str, **fields: Any) -> Any:
        bucket, key, _ = self.fs.split_path(url)
        # The user's fsspec config may add fields, for example to ask for encryption.
        own = self.fs.s3_additional_kwargs
        return await self.fs._call_s3(operation, own, Bucket=bucket, Key=key, **fields)


class Google(Bucket):
    parts_at_once = 1

    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        super().__init__(stall_seconds, beat)
        try:
            # The package's default is a subclass that asks about each bucket by gRPC.
            from gcsfs.core import GCSFileSystem
        except ImportError:
            raise missing_extra("gs://", "gcs") from None
        from aiohttp import ClientTimeout

        silence = ClientTimeout(connect=stall_seconds, sock_read=stall_seconds)
        self.fs = GCSFileSystem(requests_timeout=silence, **_FRESH)
        self.anonymous = self.fs.credentials.credentials is None
        # Its wrapper retries a refusal for half a minute, and logs a traceback for each error.
        self.fs._request = partial(inspect.unwrap(GCSFileSystem._request), self.fs)

    @contextmanager
    def open(self, url: str) -> Iterator[Stream]:
        """In one request, so that the file cannot be replaced halfway. gcsfs would make many."""
        fs = self.fs

        async def request() -> Any:
            session = await fs._set_session()
            signed = {"headers": fs._get_headers(None), "params": fs._get_params({})}
            return await session.get(fs.url(url), timeout=fs.requests_timeout, **signed)

        response = self.wait_for(request)
        try:
            if response.status == 404:
                raise FileNotFoundError(url)
            if response.status >= 400:
                raise HttpError(response.status, response.headers, self.wait_for(response.read))
            yield self.stream(response.content.read)
        finally:
            fs.loop.call_soon_threadsafe(response.release)

    def write(self, url: str, content: bytes) -> None:
        boundary, meta = uuid.uuid4().hex, json.dumps({"name": self.fs.split_path(url)[1]})
        start = (
            f"--{boundary}\nContent-Type: application/json; charset=UTF-8\n\n{meta}\n"
            f"--{boundary}\nContent-Type: {_media_type(url)}\n\n"
        )
        whole = start.encode() + content + f"\n--{boundary}--".encode()
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        self._post(self._uploads(url), whole, headers, uploadType="multipart")

    def begin_parts(self, url: str) -> str:
        meta = json.dumps({"name": self.fs.split_path(url)[1]}).encode()
        headers = {"Content-Type": "application/json", "X-Upload-Content-Type": _media_type(url)}
        return self._post(self._uploads(url), meta, headers, uploadType="resumable")["Location"]

    def write_part(self, url: str, part: UploadPart) -> None:
        """The server passes over the bytes that it has from an earlier try."""
        last = part.start + len(part.content) - 1
        span = {"Content-Range": f"bytes {part.start}-{last}/{part.whole_size}"}
        received = self._post(part.upload, part.content, span).get("Range")
        is_last = last + 1 == part.whole_size
        if received != (None if is_last else f"bytes=0-{last}"):
            raise Transient("the server kept only some of a part")

    def _uploads(self, url: str) -> str:
        return f"{self.fs._location}/upload/storage/v1/b/{self.fs.split_path(url)[0]}/o"

    def _post(self, address: str, content: bytes, headers: dict[str, str], **query: str) -> Any:
        """Return the answer's headers."""
        headers = {**headers, "Content-Length": str(len(content))}
        post = partial(self.fs._call, "POST", address, headers=headers, **query)
        return self.send(content, lambda body: post(data=body))[0]


def _media_type(url: str) -> str:
    return mimetypes.guess_type(url)[0] or "application/octet-stream"
