"""Images to shuffled WebDataset shards and a manifest. The same input gives the same bytes."""

import json
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from dist_ssl.config.schema import Data
from dist_ssl.console import say, still_working
from dist_ssl.data.catalogue import captions, manifest, tars
from dist_ssl.data.catalogue.file_samples import FileSample
from dist_ssl.data.catalogue.pack_input import (
    InputImage,
    ParquetImage,
    PieceImage,
    group_of,
    list_images,
    shuffled,
)
from dist_ssl.data.catalogue.pack_output import staging
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.pieces import Piece
from dist_ssl.data.catalogue.selection import ALL, Selection
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.decoding.images import BadImage, OtherFormat, no_memory_for
from dist_ssl.data.decoding.masks import encode_mask, read_mask
from dist_ssl.data.decoding.packing import encoded, packed
from dist_ssl.distributed.processes.workers import Workers, usable_cores
from dist_ssl.errors import UserError
from dist_ssl.progress import progress
from dist_ssl.storage.opening import open_store
from dist_ssl.storage.store import as_bytes

_BYTES_WORTH_A_WORKER = 8 * 2**20


@dataclass
class _Job:
    path: Path
    first_key: int
    samples: list[list[InputImage]]
    max_side: int | None
    groups: bool


class _Content(NamedTuple):
    content: bytes
    # Its extension and its bytes.
    mask: tuple[str, bytes] | None
    # Further ones for the JSON.
    fields: dict[str, Any]


def pack(
    source: Path | str,
    out: Path | str,
    shard_size: int,
    max_side: int | None,
    *,
    groups: bool = False,
    label_field: str | None = None,
    settings: Data | None = None,
) -> list[Shard]:
    """Images that cannot be decoded are named and left out. With `groups`, a class is a sample."""
    settings = settings or Data()
    with still_working("Listing the images"):
        images, classes = list_images(source, settings, label_field)
    if not images:
        raise UserError(f"{source} holds no images.")
    if groups and not any(map(group_of, images)):
        raise UserError(f"--groups needs sub-folders or a column of labels, and {source} has none.")
    if settings.text_field and not any(image.captions for image in images):
        raise UserError(f"{source} has no captions in {settings.text_field}.")
    samples = shuffled(images, groups=groups)
    firsts = range(0, len(samples), shard_size)
    size = sum(image.size for image in images)
    count = min(usable_cores(), len(firsts), size // _BYTES_WORTH_A_WORKER)
    write = partial(_write_shard, store=ShardStore(settings))
    shards = []
    with (
        staging(open_store(out, settings)) as (stage, hand_over),
        Workers(write, count * (count > 1)) as workers,
        progress("Packing", len(samples)) as advance,
    ):
        jobs = [
            _Job(stage / f"shard-{n:06d}.tar", at, samples[at : at + shard_size], max_side, groups)
            for n, at in enumerate(firsts)
        ]
        for job, (shard, faults) in zip(jobs, workers.map(jobs), strict=True):
            shards.append(shard)
            hand_over(job.path)
            for fault in faults:
                say(f"Left out {fault}.")
            advance(len(job.samples))
        if not any(shard.count for shard in shards):
            raise UserError(f"None of the {len(images):,} images in {source} can be read.")
        (stage / manifest.NAME).write_bytes(as_bytes(manifest.to_json(shards, str(stage), classes)))
        hand_over(stage / manifest.NAME)
    return [replace(shard, url=os.path.join(out, Path(shard.url).name)) for shard in shards]


def _write_shard(job: _Job, store: ShardStore) -> tuple[Shard, list[str]]:
    from webdataset import TarWriter  # Late, since it imports torch.

    faults = []
    selection = Selection(ALL, groups=True) if job.groups else Selection()
    with job.path.open("w+b") as file, TemporaryFile(dir=job.path.parent) as spill:
        cut_ahead = _cut_in_order(job, PieceReader(store), store.settings.no_data or (), spill)
        with TarWriter(file, encoder=False, mtime=0) as archive:
            for key, sample in enumerate(job.samples, job.first_key):
                written = 0
                for image in sample:
                    try:
                        read = (
                            cut_ahead(image)
                            if isinstance(image, PieceImage)
                            else _read(image, store)
                        )
                        members = _members(image, read, job, written)
                    except BadImage as reason:
                        faults.append(f"{_name(image)}: {reason}")
                        continue
                    except OtherFormat as error:
                        raise UserError(f"{_name(image)} {error}") from None
                    except MemoryError:
                        raise no_memory_for(image.path) from None
                    archive.write({"__key__": f"{key:09d}", **members})
                    written += 1
        index = tars.scan(file, selection=selection)
    return Shard(
        str(job.path),
        count=len(index),
        size=index.tar_size,
        digest=index.digest,
        selection=selection,
    ), faults


def _name(image: InputImage) -> str:
    return image.path + image.piece.place.in_words if isinstance(image, PieceImage) else image.path


def _read(image: FileSample | ParquetImage, store: ShardStore) -> _Content:
    if isinstance(image, ParquetImage):
        content, mask = image.read(store), image.read_mask(store)
    else:
        content, mask = image.read(), image.read_mask()
    # At its own size: a mask may have another resolution than its image.
    return _Content(content, encode_mask(read_mask(mask)) if mask else None, {})


def _cut(piece: Piece, reader: PieceReader, no_data: Sequence[float]) -> _Content:
    content = reader.content(piece) if piece.is_whole_file else encoded(reader.photo(piece))
    fields = {"place": piece.place._asdict()}
    if levels := reader.levels(piece, no_data):
        fields["levels"] = levels._asdict()
    mask = reader.mask(piece)
    return _Content(content, mask and encode_mask(mask), fields)


def _cut_in_order(
    job: _Job, reader: PieceReader, no_data: Sequence[float], spill: IO[bytes]
) -> Callable[[PieceImage], _Content]:
    """Tiles that share a strip are cut one after the other, and wait in `spill` for their turn."""
    pieces = [
        image.piece for sample in job.samples for image in sample if isinstance(image, PieceImage)
    ]
    starts = {}
    for piece in sorted(pieces, key=lambda piece: (piece.file.path, piece.slice, piece.box[1])):
        starts[id(piece)] = spill.tell()
        try:
            pickle.dump(_cut(piece, reader, no_data), spill)
        except (BadImage, OtherFormat, MemoryError) as fault:
            pickle.dump(fault, spill)

    def take(image: PieceImage) -> _Content:
        spill.seek(starts[id(image.piece)])
        if isinstance(read := pickle.load(spill), Exception):
            raise read
        return read

    return take


def _members(image: InputImage, read: _Content, job: _Job, place: int) -> dict[str, bytes]:
    """A group's images are numbered, and share one label."""
    extension, content = packed(read.content, job.max_side)
    prefix = f"{place}." if job.groups else ""
    fields: dict[str, Any] = {"path": image.path, "class_name": image.class_name, **read.fields}
    members = {prefix + extension: content}
    if image.captions:
        # Other programs read the text file, and the manifest's digest covers the JSON.
        fields["captions"] = image.captions
        members[prefix + "txt"] = captions.as_lines(image.captions).encode()
    if read.mask:
        if job.groups:
            raise UserError(f"{image.path} has a mask, and a group has no place for one.")
        extension, mask = read.mask
        members[f"mask.{extension}"] = mask
    members[prefix + "json"] = json.dumps(fields).encode()
    if image.label is not None and place == 0:
        members["cls"] = str(image.label).encode()
    return members
