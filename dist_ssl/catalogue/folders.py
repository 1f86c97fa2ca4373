"""A plain folder of images, read in place as one large shard."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.catalogue.tars import Names
from dist_ssl.console import progress
from dist_ssl.decoding.images import BadImage, check_size, is_image_name
from dist_ssl.errors import UserError
from dist_ssl.storage import local, user_cache
from dist_ssl.storage.faults import Absent, FileFault, classify

_PROBE_BYTES = 4096
_NOT_PHOTOS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class FileSample(NamedTuple):
    root: str
    path: str
    size: int
    modified: int
    label: int | None

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def class_name(self) -> str | None:
        return None if self.label is None else self.path.partition("/")[0]

    def read(self) -> bytes:
        full_path = os.path.join(self.root, self.path)
        if _size_and_date(full_path) != (self.size, self.modified):
            raise UserError(
                f"{full_path} was changed or removed while its folder was in use. "
                "Restore it, or start a new run."
            )
        check_size(self.size)
        try:
            with local.open_file(full_path) as file:
                return file.read()
        except FileFault as fault:
            raise BadImage(f"it {fault}") from None


@dataclass(frozen=True)
class ImageFolder:
    """`files` is `(samples, 3)`: size, time of last change, and class number or -1."""

    root: str
    paths: Names
    files: np.ndarray
    classes: list[str]

    @classmethod
    def walk(cls, root: str) -> Self:
        """First-level sub-folders that hold images are classes, numbered in sorted order."""
        paths = sorted(_image_paths(root, "", (os.path.realpath(root),)))
        classes = sorted({path.partition("/")[0] for path in paths if "/" in path})
        numbers = {name: number for number, name in enumerate(classes)}
        rows = (
            (*_size_and_date(os.path.join(root, path)), numbers.get(path.partition("/")[0], -1))
            for path in paths
        )
        return cls(root, Names.of(paths), np.fromiter(rows, (np.int64, 3), len(paths)), classes)

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, row: int) -> FileSample:
        size, modified, label = self.files[row].tolist()
        return FileSample(self.root, self.paths[row], size, modified, None if label < 0 else label)

    def digest(self) -> str:
        """Of names, sizes and a piece of every file. Dates play no part, so a copy has the same."""
        key = (
            self.root,
            hashlib.sha256(self.paths.text.tobytes() + self.files.tobytes()).hexdigest(),
        )
        if known := user_cache.recall(*key):
            return known.decode()
        digest = hashlib.sha256(
            self.paths.text.tobytes() + self.files[:, 0].astype("<i8").tobytes()
        )
        blocks = [range(row, min(row + 256, len(self))) for row in range(0, len(self), 256)]
        with ThreadPoolExecutor(8) as pool, progress("Indexing images", len(self)) as advance:
            for checksums in pool.map(self._probe, blocks):
                digest.update(np.array(checksums, "<u4").tobytes())
                advance(len(checksums))
        user_cache.remember(digest.hexdigest()[:24].encode(), *key)
        return digest.hexdigest()[:24]

    def _probe(self, rows: range) -> list[int]:
        checksums = []
        for sample in map(self.sample, rows):
            try:
                with local.open_file(os.path.join(self.root, sample.path)) as file:
                    file.seek(max(0, sample.size - _PROBE_BYTES) // 2)
                    checksums.append(zlib.crc32(file.read(_PROBE_BYTES)))
            except FileFault:
                checksums.append(0)
        return checksums


def holds_many_images(root: str) -> bool:
    """More than the few pictures that come with a data set's description."""
    return any(islice(_image_paths(root, "", (os.path.realpath(root),)), 10, None))


def _size_and_date(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        if not isinstance(classify(error), Absent):
            raise
        return -1, 0
    return status.st_size, status.st_mtime_ns


def _image_paths(root: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    try:
        entries = os.scandir(os.path.join(root, prefix))
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from None
    with entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NOT_PHOTOS:
                continue
            if _is_folder(entry):
                if (real := os.path.realpath(entry.path)) not in ancestors:
                    yield from _image_paths(root, f"{prefix}{entry.name}/", (*ancestors, real))
            elif is_image_name(entry.name) and (entry.is_symlink() or entry.is_file()):
                yield prefix + entry.name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        # A link that loops is at most one bad file.
        if isinstance(classify(error), Absent):
            return False
        raise UserError(f"Cannot list {entry.path}: {error.strerror}.") from None
