"""Image files, as a folder holds them or a table lists them, read in place as one large shard."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.catalogue.columns import Label
from dist_ssl.catalogue.members import accompanying_arrays
from dist_ssl.catalogue.selection import Selection
from dist_ssl.catalogue.tars import Names, grouped
from dist_ssl.console import progress
from dist_ssl.decoding.images import EXTENSIONS, BadImage, check_size, is_image_name
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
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
    class_name: str | None

    @property
    def key(self) -> str:
        return os.path.splitext(self.path)[0]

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
class FileGroup:
    """A sample of several images, which is quick to send to a worker however many they are."""

    first: FileSample
    paths: Names
    files: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def image(self, row: int) -> FileSample:
        size, modified, _ = self.files[row].tolist()
        return self.first._replace(path=self.paths[row], size=size, modified=modified)


@dataclass(frozen=True)
class ImageFolder:
    """`files` is `(images, 3)`: size, time of last change, and place in `classes` or -1.

    `starts` is None if each image is a sample, and else as `grouped` gives it.
    """

    root: str
    paths: Names
    files: np.ndarray
    classes: list[Label]
    starts: np.ndarray | None = None

    @classmethod
    def walk(cls, root: str, selection: Selection | None = None) -> Self:
        return cls.of(root, image_paths(root, selection or Selection()))

    @classmethod
    def of(cls, root: str, paths: list[str], labels: Sequence[Label | None] | None = None) -> Self:
        """With no `labels`, first-level sub-folders are classes. Names are numbered as sorted."""
        if labels is None:
            labels = [path.partition("/")[0] if "/" in path else None for path in paths]
        classes = sorted({label for label in labels if label is not None})
        places: dict[Label | None, int] = {label: place for place, label in enumerate(classes)}
        rows = (
            (*_size_and_date(os.path.join(root, path)), places.get(label, -1))
            for path, label in zip(paths, labels, strict=True)
        )
        return cls(root, Names.of(paths), np.fromiter(rows, (np.int64, 3), len(paths)), classes)

    def in_groups(self) -> Self:
        """Each class as one sample, and each image that has none."""
        places = self.files[:, 2].tolist()
        rows, starts = grouped([it if it >= 0 else -1 - row for row, it in enumerate(places)])
        paths = Names.of([self.paths[row] for row in rows])
        return replace(self, paths=paths, files=self.files[rows], starts=starts)

    def __len__(self) -> int:
        return len(self.files) if self.starts is None else len(self.starts) - 1

    def sample(self, number: int) -> FileSample | FileGroup:
        if self.starts is None:
            return self.image(number)
        first, last = self.starts[number : number + 2]
        ends = self.paths.ends[first : last + 1]
        paths = Names(self.paths.text[ends[0] : ends[-1]], ends - ends[0])
        return FileGroup(self.image(first), paths, self.files[first:last])

    def image(self, row: int) -> FileSample:
        size, modified, place = self.files[row].tolist()
        label = None if place < 0 else self.classes[place]
        number, name = (place, label) if isinstance(label, str) else (label, None)
        return FileSample(self.root, self.paths[row], size, modified, number, name)

    def digest(self) -> str:
        """Labels play no part, unless they make the groups."""
        of_files = self._digest_of_files()
        return of_files if self.starts is None else digest_of([of_files, self.starts.tolist()])

    def digest_of_labels(self) -> str:
        places = hashlib.sha256(self.files[:, 2].astype("<i8").tobytes()).hexdigest()
        return digest_of([self.classes, places])

    def _digest_of_files(self) -> str:
        """Of names, sizes and a piece of every file. Dates play no part, so a copy has the same."""
        key = (
            self.root,
            hashlib.sha256(self.paths.text.tobytes() + self.files[:, :2].tobytes()).hexdigest(),
        )
        if known := user_cache.recall(*key):
            return known.decode()
        digest = hashlib.sha256(
            self.paths.text.tobytes() + self.files[:, 0].astype("<i8").tobytes()
        )
        count = len(self.files)
        blocks = [range(row, min(row + 256, count)) for row in range(0, count, 256)]
        with ThreadPoolExecutor(8) as pool, progress("Indexing images", count) as advance:
            for checksums in pool.map(self._probe, blocks):
                digest.update(np.array(checksums, "<u4").tobytes())
                advance(len(checksums))
        user_cache.remember(digest.hexdigest()[:24].encode(), *key)
        return digest.hexdigest()[:24]

    def _probe(self, rows: range) -> list[int]:
        checksums = []
        for sample in map(self.image, rows):
            try:
                with local.open_file(os.path.join(self.root, sample.path)) as file:
                    file.seek(max(0, sample.size - _PROBE_BYTES) // 2)
                    checksums.append(zlib.crc32(file.read(_PROBE_BYTES)))
            except FileFault:
                checksums.append(0)
        return checksums


def image_paths(root: str, selection: Selection) -> list[str]:
    paths = sorted(_walk(root, selection.extensions))
    arrays = accompanying_arrays(paths)
    return [path for path in paths if path not in arrays]


def holds_photos(root: str, more_than: int) -> bool:
    return any(islice(_walk(root, EXTENSIONS), more_than, None))


def _walk(root: str, extensions: frozenset[str]) -> Iterator[str]:
    files = _file_paths(root, "", (os.path.realpath(root),))
    return (path for path in files if is_image_name(path, extensions))


def _size_and_date(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        if not isinstance(classify(error), Absent):
            raise
        return -1, 0
    return status.st_size, status.st_mtime_ns


def _file_paths(root: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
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
                    yield from _file_paths(root, f"{prefix}{entry.name}/", (*ancestors, real))
            elif entry.is_symlink() or entry.is_file():
                yield prefix + entry.name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        # A link that loops is at most one bad file.
        if isinstance(classify(error), Absent):
            return False
        raise UserError(f"Cannot list {entry.path}: {error.strerror}.") from None
