"""An image file as a sample, and the marks by which a change to it is noticed."""

import os
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dist_ssl.data.catalogue.captions import Captions
from dist_ssl.data.catalogue.tars import StringArray
from dist_ssl.data.decoding.images import BadImage, check_size
from dist_ssl.errors import UserError
from dist_ssl.storage import local
from dist_ssl.storage.faults import Absent, FileFault, classify

_PROBE_BYTES = 4096
# The size and date of a file that is not there.
LOST = (-1, 0)
# In these, pixels can change while the size and the rest of the file stay as they are.
_UNPACKED = (".npy", ".tif", ".tiff", ".dcm", ".dicom", ".bmp", ".ppm", ".pgm")
_PIECE_BYTES, _MOST_PIECES = 2**16, 256


class FileSample(NamedTuple):
    root: str
    path: str
    size: int
    modified: int
    label: int | None
    class_name: str | None
    captions: Captions = ()
    mask: "FileSample | None" = None

    @property
    def key(self) -> str:
        return os.path.splitext(self.path.removesuffix(".gz"))[0]

    @property
    def full_path(self) -> str:
        path = os.path.join(self.root, self.path)
        if path.isascii():
            return path
        try:
            os.fsencode(path)
        except UnicodeEncodeError:  # Under an ASCII locale.
            return os.fsdecode(path.encode(errors="surrogateescape"))
        return path

    def changed(self) -> UserError:
        return UserError(
            f"{self.full_path} was changed or removed while its folder was in use. "
            "Restore it, or start a new run."
        )

    def read_mask(self) -> bytes | None:
        return self.mask.read() if self.mask else None

    def read(self) -> bytes:
        if size_and_date(self.full_path) != (self.size, self.modified):
            raise self.changed()
        check_size(self.size, is_own_file=True)
        try:
            with local.open_file(self.full_path) as file:
                return file.read()
        except FileFault as fault:
            raise BadImage(f"it {fault}") from None


@dataclass(frozen=True)
class FileGroup:
    """A sample of several images, which is quick to send to a worker however many they are."""

    first: FileSample
    paths: StringArray
    files: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def image(self, row: int) -> FileSample:
        size, modified, _ = self.files[row].tolist()
        return self.first._replace(path=self.paths[row], size=size, modified=modified)


def checksums_of(sample: FileSample) -> tuple[int, int]:
    """Of a file's middle, and of as much of it as it takes to notice other pixels."""
    try:
        with local.open_file(sample.full_path) as file:
            file.seek(max(0, sample.size - _PROBE_BYTES) // 2)
            middle = zlib.crc32(file.read(_PROBE_BYTES))
            # A PNG file ends with a checksum of all its pixels.
            file.seek(max(0, sample.size - _PROBE_BYTES))
            whole = zlib.crc32(file.read(_PROBE_BYTES), middle)
            if sample.path.lower().endswith(_UNPACKED):
                for place in range(0, sample.size, max(_PIECE_BYTES, sample.size // _MOST_PIECES)):
                    file.seek(place)
                    whole = zlib.crc32(file.read(_PIECE_BYTES), whole)
    except FileFault:
        return 0, 0
    return middle, whole


def size_and_date(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        if not isinstance(classify(error), Absent):
            raise
        return LOST
    return status.st_size, status.st_mtime_ns
