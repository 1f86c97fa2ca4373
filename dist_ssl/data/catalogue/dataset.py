"""A data set: shards with known counts, and the record by which a run knows it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from dist_ssl.data.catalogue.file_samples import FileGroup, FileSample
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.pieces import Neighbours, Piece
from dist_ssl.data.catalogue.selection import AS_RELEASED, Selection
from dist_ssl.data.catalogue.shards import Shard, shard_error
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.storage.locations import parent_of

_RECORDED = ("name", "count", "size", "unpacked_size", "digest", "stamp", "selection", "content")


class TarSample(NamedTuple):
    shard: Shard
    row: int


Sample = TarSample | FileSample | FileGroup | Piece | Neighbours


@dataclass
class Dataset:
    """A sample's identity is its index: the samples of all shards, counted in order."""

    shards: list[Shard]
    folders: dict[str, ImageFolder] = field(default_factory=dict)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([shard.count for shard in self.shards], np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """`(shards + 1,)`: the index of each shard's first sample, then the total."""
        return np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def selection(self) -> Selection:
        """That of its first shard. All have the same `rules`."""
        return self.shards[0].selection

    def shard_numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, indices, side="right") - 1

    def samples(self, indices: np.ndarray) -> list[Sample]:
        numbers = self.shard_numbers(indices)
        samples: list[Sample] = []
        for number, row in zip(
            numbers.tolist(), (indices - self.starts[numbers]).tolist(), strict=True
        ):
            shard = self.shards[number]
            folder = self.folders.get(shard.url)
            samples.append(TarSample(shard, row) if folder is None else folder.sample(row))
        return samples

    def fingerprint(self) -> str:
        """The same wherever the data lies. Indexing gives the first shard a digest."""
        first = next((shard for shard in self.shards if shard.count and not shard.skipped), None)
        if first and first.selection.captions:
            return digest_of([self.counts.tolist(), first.digest, first.content])
        return digest_of([self.counts.tolist(), first.digest if first else ""])

    def identity(self) -> str:
        """Of all that is known of the samples without reading them again."""
        return digest_of(
            [
                [shard.count, shard.digest or shard.size, shard.content, shard.skipped]
                for shard in self.shards
            ]
        )

    def record(self) -> dict[str, list[Any]]:
        columns = {name: [getattr(shard, name) for shard in self.shards] for name in _RECORDED}
        return {"url": [shard.location for shard in self.shards], **columns}


def recorded_shards(record: dict[str, list[Any]]) -> list[Shard]:
    shards = [
        Shard(**dict(zip(record, row, strict=True))) for row in zip(*record.values(), strict=True)
    ]
    for shard in shards:
        # Version 0.1.0 recorded none.
        shard.selection = (
            Selection.from_json(shard.selection) if "selection" in record else AS_RELEASED
        )
    return shards


def name_shards(shards: Sequence[Shard]) -> None:
    """Name each by what follows the folder that they all share."""
    locations = [shard.location for shard in shards]
    cut = shared_length(locations)
    for shard, location in zip(shards, locations, strict=True):
        shard.name = location[cut:]


def shared_length(locations: Sequence[str]) -> int:
    """That of the folder that they all share, with its last slash."""
    folders = (folder.split("/") for folder in set(map(parent_of, locations)))
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))
    return sum(len(parts[0]) + 1 for parts in shared)


def is_named_by(shard: Shard, names: set[str]) -> bool:
    return bool(names) and (shard.name in names or shard.location in names)


def skipped_locations(shards: Sequence[Shard], names: Sequence[str]) -> list[str]:
    """`data.skip_shards` as whole locations, which cannot match a namesake in another set."""
    wanted = set(names)
    named = [shard.location for shard in shards if is_named_by(shard, wanted)]
    return list(dict.fromkeys([*named, *(name for name in names if is_location(name))]))


def is_location(name: str) -> bool:
    return name.startswith("/") or "://" in name


def check_same_data(
    shards: list[Shard], before: list[Shard], skipped: Sequence[str], setting: str, way_out: str
) -> None:
    """Refuse data other than what was recorded. The record's digests and rules are taken over."""
    changed = [
        (now, then)
        for now, then in zip(shards, before, strict=False)
        if now.count != then.count
        or (now.digest and then.digest and now.digest != then.digest)
        or (now.content and then.content and now.content != then.content)
    ]
    if len(shards) == len(before) and not changed:
        for now, then in zip(shards, before, strict=True):
            now.digest, now.content = now.digest or then.digest, now.content or then.content
            now.selection = now.selection._replace(rules=then.selection.rules)
        return
    in_place = all(now.location == then.location for now, then in changed)
    if len(shards) == len(before) and len(changed) < len(shards) and in_place:
        fault = f"of {setting} has changed since the work began"
        raise shard_error([(now, fault) for now, _ in changed], skipped)
    samples, samples_before = (sum(shard.count or 0 for shard in side) for side in (shards, before))
    example = f"; {changed[0][0].location} has changed or differs" if changed else ""
    if changed and changed[0][0].selection.captions:
        example += ", in its images or captions"
    raise UserError(
        f"{setting} is not the data that the work began with: {samples:,} samples in "
        f"{len(shards):,} shards, against {samples_before:,} in {len(before):,}{example}. {way_out}"
    )
