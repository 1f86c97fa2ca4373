"""Parts of one large file, from a disk or by range requests."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.errors import Failure
from dist_ssl.storage import local
from dist_ssl.storage.faults import as_user_error
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.store import at_once

# Parts that lie closer than this are read as one.
_GAP_ON_A_DISK, _GAP_ON_A_SERVER = 2**12, 2**16
_LARGEST_REQUEST = 2**22


class Ranges:
    """Byte ranges of a file, which is not kept open. A lost or forbidden one raises UserError."""

    def __init__(self, location: str, size: int, storage: Storage) -> None:
        self.location, self.size, self._storage = location, size, storage
        self._is_remote = is_url(location)

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> list[memoryview]:
        """Both arrays are `(N,)`. A range that reaches past the end of the file is cut short."""
        if len(starts) < 2:
            return self._fetch(list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True)))
        ends = starts + lengths
        gaps = starts[1:] - ends[:-1]
        widest = _GAP_ON_A_SERVER if self._is_remote else _GAP_ON_A_DISK
        # Ranges that lie close together are read as one block. `is_first` marks where blocks begin.
        is_first = np.append(True, (gaps < 0) | (gaps > widest))
        is_first[1:] |= starts[1:] // _LARGEST_REQUEST != starts[:-1] // _LARGEST_REQUEST
        firsts = np.flatnonzero(is_first)
        lasts = np.append(firsts[1:], len(starts)) - 1
        blocks = self._fetch(list(zip(starts[firsts].tolist(), ends[lasts].tolist(), strict=True)))
        numbers = is_first.cumsum() - 1
        within = starts - starts[firsts][numbers]
        places = zip(numbers.tolist(), within.tolist(), (within + lengths).tolist(), strict=True)
        return [blocks[number][start:end] for number, start, end in places]

    def is_readable(self) -> bool:
        """A remote file counts as readable, since its server has given its size."""
        return self._is_remote or (
            os.path.isfile(self.location) and os.access(self.location, os.R_OK)
        )

    def read_one(self, start: int, length: int) -> memoryview:
        return self._fetch([(start, start + length)])[0]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """As a file object, for a library that reads a header."""
        raw = _AsFile(self)
        try:
            yield io.BufferedReader(raw, _GAP_ON_A_SERVER if self._is_remote else _GAP_ON_A_DISK)
        finally:
            # The library may have taken a failed request for a damaged or missing page.
            if raw.failure:
                raise raw.failure

    def _fetch(self, spans: list[tuple[int, int]]) -> list[memoryview]:
        location, storage = self.location, self._storage

        def from_disk() -> list[bytes]:
            with local.open_file(location) as file:
                return [os.pread(file.fileno(), end - start, start) for start, end in spans]

        def from_server(span: tuple[int, int]) -> bytes:
            start, end = span[0], min(span[1], self.size)
            if start >= end:
                return b""
            return storage.retrying(
                location, lambda: storage.service(location).read_part(location, start, end)
            )

        with as_user_error(location):
            if not self._is_remote:
                blocks = storage.retrying(location, from_disk)
            elif len(spans) == 1:
                blocks = [from_server(spans[0])]
            else:
                blocks = at_once(from_server, spans)
        return [memoryview(block) for block in blocks]


class _AsFile(io.RawIOBase):
    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._place = ranges, 0
        # Libraries ask for a name. Given the real one, they might open the file by themselves.
        self.name = ""
        self.failure: Failure | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._ranges.size}
        self._place = origins[whence] + offset
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self.failure:
            raise self.failure
        try:
            part = self._ranges.read_one(self._place, min(len(buffer), _LARGEST_REQUEST))
        except Failure as failure:
            self.failure = failure
            raise
        buffer[: len(part)] = part
        self._place += len(part)
        return len(part)
