"""What cannot be decoded in parts is unpacked into the shard cache, and read from there in parts.

That is a volume, slice by slice, and a band of a scene that is compressed in strips.
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue import tars
from dist_ssl.data.catalogue.pieces import File
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.decoding import dicom, dicom_series
from dist_ssl.data.decoding.images import Box
from dist_ssl.data.decoding.limits import MOST_DECODED_BYTES, BadImage
from dist_ssl.data.decoding.nifti import Nifti
from dist_ssl.data.decoding.scene import Scene
from dist_ssl.data.decoding.stored import Decoded, Stored
from dist_ssl.storage.faults import as_user_error
from dist_ssl.storage.node_cache import PartialCopy
from dist_ssl.storage.service import BLOCK

# Samples come from all copies at once, and their indexes are small.
_MOST_INDEXES = 8192
_COLUMNS_OF_A_PART = 128

_Unpack = Callable[[PartialCopy], Iterator[Decoded]]


@dataclass(slots=True)
class _Copy(Shard):
    images: _Unpack = field(kw_only=True)

    @property
    def needs_cache(self) -> bool:
        return True


class Unpacked(ShardStore):
    """A copy is laid out as a shard's is, and is checked, mended and evicted in the same way."""

    def __init__(self, beside: ShardStore) -> None:
        super().__init__(beside.settings)
        self.storage, self.most_indexes = beside.storage, _MOST_INDEXES

    def slice_of(self, file: File, number: int, direction: int | None = None) -> Decoded:
        """`direction` is as for `Nifti`."""
        slices = partial(self._slices, file, direction)
        return self._read(file, f"slices across {direction}", slices, [number])[0]

    def window_of(self, file: File, scene: Scene, number: int, box: Box) -> np.ndarray:
        """As `Scene.numbers`. Other windows with the same top and bottom need no more decoding."""
        left, top, right, bottom = box

        def parts(_: PartialCopy) -> Iterator[Decoded]:
            band = scene.numbers(number, (0, top, scene.size[0], bottom))
            for first in range(0, band.shape[1], _COLUMNS_OF_A_PART):
                part = band[:, first : first + _COLUMNS_OF_A_PART]
                yield Decoded(part, Stored(band.shape[2], band.dtype, is_photo=False))

        first, skipped = divmod(left, _COLUMNS_OF_A_PART)
        wanted = range(first, -(-right // _COLUMNS_OF_A_PART))
        found = self._read(file, f"band {scene.size} {number} {top} {bottom}", parts, wanted)
        return np.hstack([part.values() for part in found])[:, skipped : skipped + right - left]

    def unpack(self, shard: Shard, copy: PartialCopy) -> tars.ShardIndex:
        assert isinstance(shard, _Copy)
        spans = []
        for content in _contents(shard.images(copy)):
            spans.append([(copy.length, len(content), zlib.crc32(content))])
            copy.write(content)
        copy.trim()
        names = list(map(str, range(len(spans))))
        return tars.ShardIndex.of(
            names, np.array(spans, np.int64), copy.length, digested=[tars.IMAGE]
        )

    def _read(self, file: File, name: str, images: _Unpack, rows: Iterable[int]) -> list[Decoded]:
        copy = _Copy(file.location, stamp=f"{file.size} {file.modified} {name}", images=images)
        with as_user_error(copy.location), self.open(copy) as (descriptor, index):
            # A fault ends the copy, and stands for all that would follow it.
            found = (index.read_image(descriptor, min(row, len(index) - 1)) for row in rows)
            return list(map(_from_bytes, found))

    def _slices(self, file: File, direction: int | None, copy: PartialCopy) -> Iterator[Decoded]:
        with ExitStack() as stack:
            source: IO[bytes] = stack.enter_context(self.storage.open(file.location))
            if is_url(file.location):
                download = stack.enter_context(
                    self.cache.partial_copy(0, self.storage.beat, beside=copy)
                )
                shutil.copyfileobj(source, download, BLOCK)
                download.trim()
                source = download.file
                source.seek(0)
            is_dicom = dicom.is_dicom(source.read(dicom.START_BYTES))
            source.seek(0)
            if not is_dicom:
                yield from Nifti(source, direction).read_slices()
            elif file.size > MOST_DECODED_BYTES:
                raise BadImage("it is over 2 GB, which is the limit for a volume")
            else:
                yield from dicom_series.read_frames(source.read())


def _contents(images: Iterator[Decoded]) -> Iterator[bytes]:
    """Each is a line of JSON, and then the values."""
    try:
        for image in images:
            stored = image.stored._asdict() | {"dtype": image.stored.dtype.str}
            yield json.dumps([image.size, stored]).encode() + b"\n" + image.values().tobytes()
    except BadImage as reason:
        yield json.dumps(str(reason)).encode() + b"\n"


def _from_bytes(content: bytes) -> Decoded:
    end = content.index(b"\n")
    header = json.loads(content[:end])
    if isinstance(header, str):
        raise BadImage(header)
    (width, height), fields = header
    span = fields["span"] and tuple(fields["span"])
    stored = Stored(**fields | {"dtype": np.dtype(fields["dtype"]), "span": span})
    values = np.frombuffer(content[end + 1 :], stored.dtype)
    return Decoded(values.reshape(height, width, stored.channels), stored)
