"""Image files, as a folder holds them or a table lists them, read in place as one large shard."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from dist_ssl.console import counted
from dist_ssl.data.catalogue import captions
from dist_ssl.data.catalogue.captions import Captions
from dist_ssl.data.catalogue.file_samples import (
    LOST,
    FileGroup,
    FileSample,
    checksums_of,
    size_and_date,
)
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.selection import some
from dist_ssl.data.catalogue.tars import StringArray, grouped
from dist_ssl.data.catalogue.walking import file_ending
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.progress import progress, tracked
from dist_ssl.storage import user_cache


@dataclass(frozen=True)
class ImageFolder:
    """`files` is `(images, 3)`: size, time of last change, and place in `classes` or -1.

    `starts` is None if each image is a sample, and else as `grouped` gives it.
    """

    root: str
    paths: StringArray
    files: np.ndarray
    classes: list[Label]
    starts: np.ndarray | None = None
    # From a table: each image's row if a row has several, and the columns that were read.
    rows: np.ndarray | None = None
    members: frozenset[str] = frozenset()
    label_column: str | None = None
    # How many files of each ending lie among the images, and are none.
    others: dict[str, int] = field(default_factory=dict)
    # If captions were asked for: each image's, as lines, and where they were found, in words.
    texts: StringArray | None = None
    text_origin: str = ""
    # A row for each image, whose path is empty if it has no mask. Then the masks of no image.
    masks: "ImageFolder | None" = None
    stray_masks: Sequence[str] = ()

    @classmethod
    def of(cls, root: str, paths: list[str], labels: Sequence[Label | None] | None = None) -> Self:
        """With no `labels`, first-level sub-folders are classes. Names are numbered as sorted."""
        if labels is None:
            labels = list(map(class_folder, paths))
        classes = sorted({label for label in labels if label is not None})
        places: dict[Label | None, int] = {label: place for place, label in enumerate(classes)}
        rows = (
            (*(size_and_date(os.path.join(root, path)) if path else LOST), places.get(label, -1))
            for path, label in zip(paths, labels, strict=True)
        )
        return cls(
            root, StringArray.of(paths), np.fromiter(rows, (np.int64, 3), len(paths)), classes
        )

    def beside(self, other_paths: Sequence[str]) -> Self:
        return replace(self, others=dict(Counter(map(file_ending, other_paths)).most_common()))

    def with_masks(self, paths: list[str], strays: Sequence[str] = ()) -> Self:
        if not (any(paths) or strays):
            return self
        masks = ImageFolder.of(self.root, paths, [None] * len(paths))
        return replace(self, masks=masks, stray_masks=strays)

    def count_masks(self) -> int:
        return 0 if self.masks is None else int(np.count_nonzero(np.diff(self.masks.paths.ends)))

    def check_masks(self) -> None:
        """For work that uses them. A mask that finds no image is a sign of other naming."""
        if self.masks is None:
            return
        if self.stray_masks:
            raise UserError(
                f"{self.root} has {counted(len(self.stray_masks), 'mask')} with no image, or for "
                f"one that has two: {some(self.stray_masks)}. Give each mask its image's name but "
                "for the ending, or pair them in a table with the columns path and mask."
            )
        absent = np.flatnonzero(self.masks.files[:, 0] < 0).tolist()
        if lost := [path for row in absent if (path := self.masks.paths[row])]:
            raise UserError(
                f"These masks are not in {self.root}: {some(lost)}. Restore them, or mend the "
                "table that lists them."
            )

    def with_captions(self, of_images: Sequence[Captions], origin: str) -> Self:
        texts = StringArray.of(list(map(captions.as_lines, of_images)))
        return replace(self, texts=texts, text_origin=origin)

    def with_captions_beside(self, text_field: str | None) -> Self:
        rows = tracked("Reading captions", range(len(self.files)))
        found = [captions.beside(self.image(row).full_path, text_field) for row in rows]
        read = (".json", file_ending("a" + (captions.ending_of(text_field) or "")))
        others = {ending: count for ending, count in self.others.items() if ending not in read}
        return replace(self, others=others).with_captions(found, "files beside the images")

    def count_captions(self) -> int:
        if self.texts is None:
            return 0
        line_breaks = np.count_nonzero(self.texts.text == ord("\n"))
        return int(line_breaks + np.count_nonzero(np.diff(self.texts.ends)))

    def other_files(self) -> str:
        kinds = some([f"{count:,} {ending}" for ending, count in self.others.items()])
        return f"{kinds} {'file' if sum(self.others.values()) == 1 else 'files'}"

    @cached_property
    def folders(self) -> set[str]:
        """Those that hold an image, from `root`."""
        return {self.paths[row].rpartition("/")[0] for row in range(len(self.files))}

    @property
    def has_pairs(self) -> bool:
        return len(self) < len(self.files)

    @property
    def has_classes_as_groups(self) -> bool:
        firsts = self.files[:0] if self.starts is None else self.files[self.starts[:-1]]
        return int((firsts[:, 2] >= 0).sum()) == len(self.classes)

    def real_paths(self) -> Iterator[str]:
        root = os.path.realpath(self.root)
        for row in range(len(self.files)):
            yield os.path.normpath(os.path.join(root, self.paths[row]))

    def labelled_files(self) -> Iterator[str]:
        return compress(self.real_paths(), self.files[:, 2] >= 0)

    def in_groups(self) -> Self:
        """Each row of several images or else each class as one sample, and each other image."""
        places = (self.files[:, 2] if self.rows is None else self.rows).tolist()
        rows, starts = grouped(
            [place if place >= 0 else -1 - row for row, place in enumerate(places)]
        )
        paths = StringArray.of([self.paths[row] for row in rows])
        files = self.files[rows]
        return replace(self, paths=paths, files=files, starts=starts, rows=None, masks=None)

    def __len__(self) -> int:
        return len(self.files) if self.starts is None else len(self.starts) - 1

    def sample(self, number: int) -> FileSample | FileGroup:
        if self.starts is None:
            return self.image(number)
        first, last = self.starts[number : number + 2]
        ends = self.paths.ends[first : last + 1]
        paths = StringArray(self.paths.text[ends[0] : ends[-1]], ends - ends[0])
        return FileGroup(self.image(first), paths, self.files[first:last])

    def image(self, row: int) -> FileSample:
        size, modified, place = self.files[row].tolist()
        label = None if place < 0 else self.classes[place]
        number, name = (place, label) if isinstance(label, str) else (label, None)
        texts = () if self.texts is None else captions.from_lines(self.texts[row])
        mask = self.masks.image(row) if self.masks and self.masks.paths[row] else None
        return FileSample(self.root, self.paths[row], size, modified, number, name, texts, mask)

    def digests(self) -> tuple[str, str]:
        """`Shard.digest` and `Shard.content`. Labels play no part, unless they make the groups."""
        of_files, content = self._digests_of_files()
        if self.texts is not None:
            of_texts = hashlib.sha256(self.texts.text.data)
            of_texts.update(self.texts.ends.astype("<i8").tobytes())
            content = digest_of([content, of_texts.hexdigest()])
        if self.starts is None:
            return of_files, content
        return digest_of([of_files, self.starts.tolist()]), content

    def digest_of_labels(self) -> str:
        places = hashlib.sha256(self.files[:, 2].astype("<i8").tobytes()).hexdigest()
        return digest_of([self.classes, places])

    def digest_with_masks(self, digest: str | None) -> str | None:
        """A digest of the images, to one that also covers their masks if they have any."""
        return digest if self.masks is None else digest_of([digest, self.masks.digests()])

    def _digests_of_files(self) -> list[str]:
        """Of names, sizes and pieces of every file. Dates play no part, so a copy has the same."""
        names = self.paths.text.tobytes()
        key = ("files", self.root, hashlib.sha256(names + self.files[:, :2].tobytes()).hexdigest())
        if known := user_cache.recall(*key):
            return known.decode().split()
        listed = hashlib.sha256(names + self.files[:, 0].astype("<i8").tobytes())
        digests = [listed, listed.copy()]
        count = len(self.files)
        blocks = [range(row, min(row + 256, count)) for row in range(0, count, 256)]
        with ThreadPoolExecutor(8) as pool, progress("Indexing images", count) as advance:
            for checksums in pool.map(self._probe, blocks):
                for digest, column in zip(digests, checksums.T, strict=True):
                    digest.update(column.tobytes())
                advance(len(checksums))
        found = [digest.hexdigest()[:24] for digest in digests]
        user_cache.remember(" ".join(found).encode(), *key)
        return found

    def _probe(self, rows: range) -> np.ndarray:
        return np.array([checksums_of(self.image(row)) for row in rows], "<u4")


def class_folder(path: str) -> str | None:
    return as_text(path.partition("/")[0]) if "/" in path else None


def as_text(path: str) -> str:
    """Under an ASCII locale, the system gives a name's other bytes undecoded."""
    if path.isascii():
        return path
    return path.encode(errors="surrogateescape").decode(errors="surrogateescape")
