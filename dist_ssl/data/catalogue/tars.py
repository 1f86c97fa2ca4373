"""One pass over a tar file gives the index by which its samples are read, and checked, later.

No member is decoded or written anywhere here.
"""

import hashlib
import io
import os
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import BinaryIO, Self

import numpy as np

from dist_ssl.data.catalogue import captions
from dist_ssl.data.catalogue.members import (
    KeyOf,
    accompanying_arrays,
    choose,
    masks_among,
    stem_of,
    used_members,
)
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.decoding.images import MOST_BYTES, BadImage, check_size, is_image_name
from dist_ssl.files import digest_of
from dist_ssl.storage.faults import FileFault

IMAGE, LABEL, JSON, TEXT, MASK = range(5)
_PARTS = {".cls": LABEL, ".json": JSON}
_ABSENT = (0, -1, 0)
_LONGEST_EMPTY_TAR = 2**20

Span = tuple[int, int, int]


@dataclass(frozen=True)
class StringArray:
    """Many strings in two flat arrays, which cost a fraction of a list's memory."""

    text: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, names: list[str]) -> Self:
        encoded = [name.encode(errors="surrogateescape") for name in names]
        ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), ends)

    def __getitem__(self, row: int) -> str:
        encoded = self.text.data[self.ends[row] : self.ends[row + 1]]
        return str(encoded, "utf-8", "surrogateescape")


def grouped(groups: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """The rows, group by group as they first appear, and where each group starts, then the end."""
    numbers: dict[Hashable, int] = {}
    of_rows = np.array([numbers.setdefault(group, len(numbers)) for group in groups], np.int64)
    starts = np.concatenate([[0], np.bincount(of_rows).cumsum()])
    return np.argsort(of_rows, kind="stable"), starts


@dataclass(frozen=True)
class ShardIndex:
    """`spans` is `(images, 3, 3)`: for image, label and JSON, the offset, size and CRC-32.

    If captions were asked for, their text is a fourth part, which `digest` does not cover. If any
    sample has a mask, that is a fifth.
    `starts` is empty if each image is a sample, and else as `grouped` gives it.
    """

    keys: StringArray
    spans: np.ndarray
    starts: np.ndarray
    digest: str
    tar_size: int
    # Those of `data.member` that it holds.
    members: tuple[str, ...]
    text_digest: str

    @classmethod
    def of(
        cls,
        keys: list[str],
        spans: np.ndarray,
        size: int,
        groups: Sequence[Hashable] = (),
        digested: Sequence[int] = (IMAGE, LABEL, JSON),
        members: Sequence[str] = (),
    ) -> Self:
        starts = np.empty(0, np.int64)
        if groups:
            rows, starts = grouped(groups)
            keys, spans = [keys[row] for row in rows], spans[rows]
        names = StringArray.of(keys)
        digest = hashlib.sha256(names.text.tobytes())
        for numbers in (spans[:, list(digested), 1:], starts):
            digest.update(numbers.astype("<i8").tobytes())
        of_texts = _digest_of_part(spans, TEXT)
        return cls(names, spans, starts, digest.hexdigest()[:24], size, tuple(members), of_texts)

    def __len__(self) -> int:
        return len(self.starts[1:]) or len(self.spans)

    def content(self, selection: Selection) -> str | None:
        """`Shard.content`."""
        if selection.captions:
            return digest_of([self.text_digest, selection.text_field])
        return _digest_of_part(self.spans, MASK)[:24] if self.has_masks else None

    @property
    def has_masks(self) -> bool:
        return self.spans.shape[1] > MASK

    def rows(self, sample: int) -> range:
        if len(self.starts):
            return range(*self.starts[sample : sample + 2])
        return range(sample, sample + 1)

    def read(self, descriptor: int, row: int, part: int) -> bytes | None:
        offset, size, checksum = self.spans[row, part].tolist()
        if size < 0:
            return None
        check_size(size)
        content = os.pread(descriptor, size, offset)
        if len(content) != size or zlib.crc32(content) != checksum:
            raise FileFault("has changed since it was indexed")
        return content

    def read_image(self, descriptor: int, row: int) -> bytes:
        content = self.read(descriptor, row, IMAGE)
        if content is None:
            raise BadImage("it is a link or a sparse file, with no bytes of its own in the shard")
        return content

    def read_mask(self, descriptor: int, row: int) -> bytes | None:
        return (self.read(descriptor, row, MASK) or None) if self.has_masks else None

    def read_captions(self, descriptor: int, row: int, text_field: str | None) -> captions.Captions:
        def small(part: int) -> bytes | None:
            fits = self.spans[row, part, 1] <= captions.MOST_BYTES
            return self.read(descriptor, row, part) if fits else None

        return captions.of_files(small(TEXT), small(JSON), text_field)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            text=self.keys.text,
            ends=self.keys.ends,
            spans=self.spans,
            starts=self.starts,
            digest=self.digest,
            text_digest=self.text_digest,
            tar_size=self.tar_size,
            members=np.array(self.members, str),
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = np.load(io.BytesIO(content), allow_pickle=False)
        keys = StringArray(arrays["text"], arrays["ends"])
        digest, size = str(arrays["digest"]), int(arrays["tar_size"])
        members = tuple(arrays["members"].tolist())
        of_texts = str(arrays["text_digest"])
        return cls(keys, arrays["spans"], arrays["starts"], digest, size, members, of_texts)


def _digest_of_part(spans: np.ndarray, part: int) -> str:
    return hashlib.sha256(spans[:, part : part + 1, 1:].astype("<i8").tobytes()).hexdigest()


def scan(
    file: BinaryIO, beat: Callable[[], None] = lambda: None, selection: Selection | None = None
) -> ShardIndex:
    """Index an uncompressed tar, calling `beat` as it goes. Raises FileFault if it is damaged."""
    selection = selection or Selection()
    found: list[tuple[str, Span]] = []
    companions: dict[tuple[str, int], list[Span]] = defaultdict(list)
    parts = dict(_PARTS)
    if selection.captions and (ending := captions.ending_of(selection.text_field)):
        parts[ending] = TEXT
    for name, span in _members(file, beat, selection.extensions, tuple(parts)):
        if ending := next(filter(name.lower().endswith, parts), None):
            companions[name[: -len(ending)], parts[ending]].append(span)
        else:
            found.append((name, span))
    described = {stem for stem, part in companions if part != TEXT}
    names = [name for name, _ in found]
    counts, key_of = choose(names, described, selection)
    images = [(stem_of(name), span) for name, span in compress(found, counts)]
    masks = masks_among(names, key_of, selection)
    for (name, span), is_image in zip(found, counts, strict=True):
        if name in masks and not is_image:
            companions[masks[name], MASK].append(span)
    last = MASK if masks else TEXT if selection.captions else JSON
    keys, spans = _pair_up(images, companions, key_of, range(LABEL, last + 1))
    digested = [IMAGE, LABEL, JSON]
    # In the other cases, stored runs and manifests hold a digest that leaves the masks out.
    if masks and not (selection.members or accompanying_arrays(names)):
        digested.append(MASK)
    groups = [key_of(stem) for stem, _ in images] if selection.groups else []
    members = used_members(compress(names, counts), key_of, selection)
    return ShardIndex.of(keys, spans, file.seek(0, os.SEEK_END), groups, digested, members)


def check_start(start: bytes) -> None:
    """Refuse what is no tar by its first megabytes, before the rest is fetched or unpacked."""
    try:
        tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        # An empty tar is a few blocks of zeros.
        if start.strip(b"\0") or len(start) > _LONGEST_EMPTY_TAR:
            raise FileFault(f"is not a tar file ({error} at its start)") from None


def _members(
    file: BinaryIO, beat: Callable[[], None], extensions: frozenset[str], endings: tuple[str, ...]
) -> list[tuple[str, Span]]:
    members: list[tuple[str, Span]] = []
    link_targets: dict[str, Span] = {}
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                beat()
                if member.isdir() or not _is_wanted(member.name, extensions, endings):
                    continue
                span = link_targets.get(member.linkname, _ABSENT) if member.islnk() else _ABSENT
                if member.isreg() and not member.issparse():
                    file.seek(member.offset_data)
                    content = file.read(member.size) if member.size <= MOST_BYTES else b""
                    span = (member.offset_data, member.size, zlib.crc32(content))
                link_targets[member.name] = span
                members.append((member.name, span))
            end = archive.offset
    except (tarfile.TarError, ValueError) as error:
        raise FileFault(f"is cut short, damaged or not a plain tar file ({error})") from None
    _check_ending(file, end)
    return members


def _is_wanted(name: str, extensions: frozenset[str], endings: tuple[str, ...]) -> bool:
    base = name.rpartition("/")[2]
    if base.startswith("._") or "__MACOSX/" in name:
        return False
    return is_image_name(base, extensions) or base.lower().endswith(endings)


def _check_ending(file: BinaryIO, end: int) -> None:
    # tarfile ends quietly at a cut between members, and at a header that it cannot read.
    file.seek(end)
    while block := file.read(2**20):
        if block.strip(b"\0"):
            raise FileFault(f"is cut short or has a damaged header at byte {end:,}")
    if file.tell() < end + tarfile.BLOCKSIZE:
        raise FileFault("is cut short: the end-of-archive marker is missing")


def _pair_up(
    images: list[tuple[str, Span]],
    companions: dict[tuple[str, int], list[Span]],
    key_of: KeyOf,
    parts: Sequence[int],
) -> tuple[list[str], np.ndarray]:
    """Each image takes the `parts` of its stem, else of its key."""
    stems = Counter(stem for stem, _ in images)
    short_keys = Counter(key_of(stem) for stem, _ in images)
    seen: Counter[str] = Counter()
    keys, spans = [], []
    for stem, image in images:
        key = key_of(stem)
        keys.append(key if short_keys[key] == 1 else stem)
        spans.append(image)
        for part in parts:
            found = companions.get((stem, part)) or companions.get((key, part)) or [_ABSENT]
            if len(found) not in (1, stems[stem]):
                raise FileFault(
                    f"has {stems[stem]} images and {len(found)} label, mask, text or JSON files "
                    f"under the name {stem}, so it is unclear which belong together"
                )
            spans.append(found[seen[stem] % len(found)])
        seen[stem] += 1
    return keys, np.array(spans, np.int64).reshape(-1, 1 + len(parts), 3)
