"""Volumes are unpacked into the shard cache, so that one slice can be read without the others."""

import io
import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np

from dist_ssl.catalogue import tars
from dist_ssl.catalogue.pieces import File
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.catalogue.shards import Shard
from dist_ssl.config.fields import is_url
from dist_ssl.decoding import dicom, dicom_series
from dist_ssl.decoding.limits import MOST_DECODED_BYTES, BadImage
from dist_ssl.decoding.nifti import Nifti
from dist_ssl.decoding.stored import Decoded, Stored
from dist_ssl.errors import UserError
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import Part
from dist_ssl.storage.service import BLOCK

# Samples come from all volumes at once, and a volume's table is small.
_MOST_TABLES = 8192


@dataclass(slots=True)
class _Volume(Shard):
    # As for `Nifti`.
    direction: int | None = None

    @property
    def needs_cache(self) -> bool:
        return True


class VolumeStore(ShardStore):
    """A volume's copy is laid out as a shard's, with one slice for each image."""

    def __init__(self, beside: ShardStore) -> None:
        super().__init__(beside.settings)
        self.storage, self.most_tables = beside.storage, _MOST_TABLES

    def read_slice(self, file: File, number: int, direction: int | None = None) -> Decoded:
        stamp = f"{file.size}-{file.modified}-{direction}"
        volume = _Volume(file.location, size=file.size, stamp=stamp, direction=direction)
        try:
            with self.open(volume) as (descriptor, table):
                # A fault ends the copy, and stands for all the slices after it.
                content = table.read_image(descriptor, min(number, len(table) - 1))
        except FileFault as fault:
            raise UserError(f"{volume.location} {fault}.") from None
        return _from_bytes(content)

    def unpack(self, shard: Shard, copy: Part) -> tars.Table:
        assert isinstance(shard, _Volume)
        spans = []
        with ExitStack() as stack:
            source: IO[bytes] = stack.enter_context(self.storage.open(shard.url))
            if is_url(shard.url):
                download = stack.enter_context(self.cache.part(0, self.storage.beat, beside=copy))
                shutil.copyfileobj(source, download, BLOCK)
                download.trim()
                source = download.file
            for content in _contents(source, shard):
                spans.append([(copy.length, len(content), zlib.crc32(content))])
                copy.write(content)
        copy.trim()
        names = list(map(str, range(len(spans))))
        return tars.Table.of(names, np.array(spans, np.int64), copy.length, digested=[tars.IMAGE])


def _contents(source: IO[bytes], volume: _Volume) -> Iterator[bytes]:
    size = source.seek(0, io.SEEK_END)
    source.seek(0)
    is_dicom = dicom.is_dicom(source.read(dicom.START_BYTES))
    source.seek(0)
    try:
        if not is_dicom:
            yield from map(_to_bytes, Nifti(source, volume.direction).read_slices())
        elif size > MOST_DECODED_BYTES:
            raise BadImage("it is over 2 GB, which is the limit for a volume")
        else:
            yield from map(_to_bytes, dicom_series.read_frames(source.read()))
    except BadImage as reason:
        yield json.dumps(str(reason)).encode() + b"\n"


def _to_bytes(image: Decoded) -> bytes:
    """A line of JSON, and then the values."""
    header = image.stored._replace(dtype=image.stored.dtype.str)  # type: ignore[arg-type]
    return json.dumps([image.size, header]).encode() + b"\n" + image.values().tobytes()


def _from_bytes(content: bytes) -> Decoded:
    end = content.index(b"\n")
    header = json.loads(content[:end])
    if isinstance(header, str):
        raise BadImage(header)
    (width, height), stored = header[0], Stored(*header[1])
    span = stored.span and (stored.span[0], stored.span[1])
    stored = stored._replace(dtype=np.dtype(stored.dtype), span=span)
    values = np.frombuffer(content[end + 1 :], stored.dtype)
    return Decoded(values.reshape(height, width, stored.channels), stored)
