"""A `Store` under a prefix in a bucket."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from dist_ssl.config.schema import Data
from dist_ssl.console import still_working
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import replacing
from dist_ssl.storage.buckets import Bucket, UploadPart
from dist_ssl.storage.faults import Absent, FileFault
from dist_ssl.storage.lease import Lease
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.service import BLOCK
from dist_ssl.storage.store import Store, as_bytes, at_once

T = TypeVar("T")
# Larger files are sent in parts, so that only a failed part is sent again. S3 takes 10,000 parts.
_PART_BYTES, _MOST_PARTS = 16 * 2**20, 10_000


class BucketStore(Store):
    """Each request is tried again up to `settings.retries` times. Then a Failure is raised."""

    commits_folders = False

    def __init__(self, url: str, settings: Data | None = None) -> None:
        super().__init__()
        self.location, self.storage = url, Storage(settings or Data())
        # Where `stage` and `on_disk` make their folders. None means the system's temporary folder.
        self.scratch: Path | None = None

    def place(self, name: str = "") -> str:
        return f"{self.location}/{name}".rstrip("/")

    def under(self, folder: str) -> "BucketStore":
        inside = BucketStore(self.place(folder))
        inside.storage, inside.scratch = self.storage, self.scratch
        return inside

    def folders_with(self, name: str) -> Sequence[str]:
        files = map(os.path.split, self.list(deep=True))
        return [folder for folder, file in files if file == name]

    def list(self, folder: str = "", *, deep: bool = False) -> dict[str, int]:
        found = self._read(folder, lambda bucket, url: bucket.entries(url, deep=deep)) or []
        inside = self.place(folder).partition("://")[2] + "/"
        sizes = {}
        for entry in found:
            key = entry.url.partition("://")[2]
            # A name will become a path on this machine, so a key with a part like `..` is left out.
            if key.startswith(inside) and {"", ".", ".."}.isdisjoint(key.split("/")):
                name = key.removeprefix(inside)
                sizes[f"{name}/" if entry.is_folder else name] = entry.size or 0
        return dict(sorted(sizes.items()))

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        def read(bucket: Bucket, url: str) -> bytes:
            if start or stop:
                return bucket.read_part(url, start, stop)
            with bucket.open(url) as stream:
                return stream.read()

        return self._read(name, read)

    def download(self, names: Iterable[str], folder: Path) -> None:
        """Copy these files into `folder`. Absent ones are skipped."""

        def download_one(name: str) -> None:
            def copy(bucket: Bucket, url: str) -> None:
                with bucket.open(url) as stream:
                    stream.peek()  # Raises if the file is absent, before a folder is made.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with replacing(folder / name, durable=False) as path, path.open("wb") as file:
                        shutil.copyfileobj(stream, file, BLOCK)

            self._read(name, copy)

        at_once(download_one, names)

    def put(self, name: str, content: bytes | str, *, durable: bool = True) -> None:
        self.upload(name, io.BytesIO(as_bytes(content)))

    def upload(
        self, name: str, file: BinaryIO, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        """Send what `file` holds now. `advance` is called with the size of each part sent."""
        size = file.seek(0, os.SEEK_END)
        if size <= _PART_BYTES:
            content = _read_at(file, 0, size)
            self._change(name, lambda bucket, url: bucket.write(url, content))
            advance(size)
            return
        step = _PART_BYTES * math.ceil(size / (_PART_BYTES * _MOST_PARTS))
        upload = self._change(name, lambda bucket, url: bucket.begin_parts(url))

        def send(start: int) -> Any:
            content = _read_at(file, start, min(step, size - start))
            part = UploadPart(upload, start // step + 1, start, size, content)
            receipt = self._change(name, lambda bucket, url: bucket.write_part(url, part))
            advance(len(content))
            return receipt

        try:
            receipts = at_once(send, range(0, size, step), self._service().parts_at_once)
            self._change(name, lambda bucket, url: bucket.end_parts(url, upload, receipts))
        except Failure:
            with suppress(Exception):  # Its parts are billed. One try, as the bucket may be down.
                self._service().abort_parts(self.place(name), upload)
            raise

    @contextmanager
    def stage(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch, prefix=".dist-ssl-") as folder:
            yield Path(folder)

    def move_in(self, name: str, staged: Path) -> None:
        with staged.open("rb") as file:
            self.upload(name, file)
        staged.unlink()

    @contextmanager
    def on_disk(self, names: Iterable[str]) -> Iterator[Path]:
        with self.stage() as folder:
            try:
                with still_working(f"Fetching {self}"):
                    self.download(names, folder)
                yield folder
            except UserError as error:  # Users know the URL, and not the copy.
                error.args = (error.args[0].replace(str(folder), self.location), *error.args[1:])
                raise

    def remove(self, *names: str) -> None:
        for name in names:
            inside = self.list(name.rstrip("/"), deep=True) if name.endswith("/") else [""]
            for file in inside:
                self._change(name + file, lambda bucket, url: bucket.remove(url))

    def rename_folder(self, folder: str, new_name: str) -> None:
        files = self.list(folder, deep=True)
        with self.under(folder).on_disk(files) as copy:
            for file in files:
                self.move_in(f"{new_name}/{file}", copy / file)
        self.remove(f"{folder}/")

    def lease(self, name: str) -> Lease:
        settings = self.storage.settings
        one_try = {"retries": 0, "stall_seconds": min(5.0, settings.stall_seconds)}
        return Lease(self, BucketStore(self.location, settings.model_copy(update=one_try)), name)

    def _service(self) -> Bucket:
        return cast(Bucket, self.storage.service(self.location))

    def _read(self, name: str, work: Callable[[Bucket, str], T]) -> T | None:
        """Run a request that reads, with retries. Return None if the file is absent."""
        url = self.place(name)

        def attempt() -> T | None:
            try:
                return work(self._service(), url)
            except FileNotFoundError:
                return None

        try:
            return self.storage.retrying(url, attempt)
        except Absent:
            return None
        except FileFault as fault:
            raise UserError(f"{url} {fault}. Check the URL and your credentials.") from None

    def _change(self, name: str, work: Callable[[Bucket, str], T]) -> T:
        """Run a request that writes or deletes, with retries, while the lease is held."""
        url = self.place(name)

        def attempt() -> T:
            self.check_lease()
            return work(self._service(), url)

        try:
            return self.storage.retrying(url, attempt, verb="write")
        except Absent:
            raise UserError(f"The bucket of {url} does not exist. Create it first.") from None
        except FileFault as fault:
            words = str(fault).replace("be read", "be written")
            raise UserError(f"{url} {words}. Check the URL and your credentials.") from None


def _read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Does not move the file's position, so threads can share the file."""
    if isinstance(file, io.BytesIO):
        return file.getvalue()[start : start + size]
    return os.pread(file.fileno(), size, start)
