"""A row of features for each sample, in files of consecutive samples that carry a checksum."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dist_ssl.console import count_bytes
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import write_atomically
from dist_ssl.storage.seals import seal, unseal

_NUMBER = np.dtype("<i8")


class Stores(NamedTuple):
    """What gives the `(N, D)` features of `(N,)` samples, where a tower has run already."""

    images: Callable[[np.ndarray], np.ndarray] | None = None
    # Also takes the place of each caption among its sample's.
    captions: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


NO_STORES = Stores()


def stored_type(precision: str) -> np.dtype:
    return np.dtype(np.float64 if precision == "fp64" else np.float32)


class StoredFeatures:
    """`key` names all that the rows follow from. Only one part is ever in memory."""

    def __init__(
        self, folder: Path, key: str, parts: list[range], width: int, dtype: np.dtype
    ) -> None:
        self.folder, self.parts = folder / key, parts
        self._key, self._width, self._dtype = key, width, dtype
        self._row_bytes = width * dtype.itemsize
        self._starts = np.array([part.start for part in parts])

    def size(self, number: int) -> int:
        return len(self.parts[number]) * self._row_bytes

    def read(self, number: int) -> bytes | None:
        """None if the part is absent or in any way damaged."""
        try:
            return unseal(self._path(number).read_bytes(), self._seal_key(number))
        except OSError:
            return None

    def content(self, batches: Iterable[Any]) -> bytes:
        """Of a part, from the rows of each of its batches."""
        return b"".join(batches)

    def write(self, number: int, rows: bytes) -> None:
        assert len(rows) >= self.size(number)
        try:
            write_atomically(self._path(number), seal(rows, self._seal_key(number)), durable=False)
        except OSError as error:
            raise Failure(
                f"Cannot store features in {self.folder}: {error.strerror}. Make "
                "room, and run the same command to go on."
            ) from None

    def check_room(self, numbers: list[int]) -> None:
        need, free = sum(map(self.size, numbers)), shutil.disk_usage(self.folder).free
        if need > free:
            raise UserError(
                f"The stored features need {count_bytes(need)} in {self.folder}, which has "
                f"{count_bytes(free)} free. Make room, or store none: set "
                "method.teacher_pass=each_view, or for a locked tower method.locked_pass=each_step."
            )

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """`(N,)` samples to `(N, D)`. Their parts must have been checked with `read`."""
        return self._rows(indices, lambda file, part, place, sample: sample * self._row_bytes)

    def _rows(
        self, indices: np.ndarray, offset_of: Callable[[int, range, int, int], int]
    ) -> np.ndarray:
        """`offset_of` takes a part's file and range, and a place in `indices` and in the part."""
        rows = np.empty((len(indices), self._width), self._dtype)
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        in_parts = (indices - self._starts[numbers]).tolist()
        try:
            for number in set(numbers.tolist()):
                with open(self._path(number), "rb", buffering=0) as file:
                    for place in np.flatnonzero(numbers == number).tolist():
                        offset = offset_of(
                            file.fileno(), self.parts[number], place, in_parts[place]
                        )
                        row = os.pread(file.fileno(), self._row_bytes, offset)
                        rows[place] = np.frombuffer(row, self._dtype, self._width)
        except (OSError, ValueError) as error:
            raise Failure(
                f"The stored features in {self.folder} can no longer be read ({error}). Run "
                "the same command: it makes them again, and resumes."
            ) from None
        return rows

    def _path(self, number: int) -> Path:
        part = self.parts[number]
        return self.folder / f"{part.start:012d}-{part.stop:012d}"

    def _seal_key(self, number: int) -> str:
        return self._key + self._path(number).name


class StoredCaptions(StoredFeatures):
    """A row for each caption. A part begins with the number of each sample's first row, and `size`
    counts one row for each sample.
    """

    def size(self, number: int) -> int:
        return len(self.parts[number]) * (_NUMBER.itemsize + self._row_bytes)

    def content(self, batches: Iterable[Any]) -> bytes:
        """A batch is the `(n,)` counts of its samples' rows, and those rows."""
        counts, rows = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        return (counts.cumsum() - counts).astype(_NUMBER).tobytes() + rows.tobytes()

    def caption_rows(self, indices: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        def offset_of(file: int, part: range, place: int, sample: int) -> int:
            size = _NUMBER.itemsize
            (first,) = np.frombuffer(os.pread(file, size, sample * size), _NUMBER)
            return len(part) * size + (first + numbers[place]) * self._row_bytes

        return self._rows(indices, offset_of)

    def _path(self, number: int) -> Path:
        return super()._path(number).with_suffix(".captions")


def data_key(dataset: Dataset) -> list[object]:
    """Changes with the data, and is the same on a node that has another copy of it."""
    return [dataset.identity(), [shard.stamp for shard in dataset.shards if not shard.digest]]
