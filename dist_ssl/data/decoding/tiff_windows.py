"""Windows of one level of a TIFF file. Only the stored tiles or strips that they touch are read.

TIFF's word for a stored tile or strip is a segment.
"""

import math
from typing import Any

import numpy as np

from dist_ssl.data.decoding import tiff_tags
from dist_ssl.data.decoding.limits import MOST_BYTES, BadImage
from dist_ssl.data.decoding.pictures import Box
from dist_ssl.storage.memory_cache import LruCache
from dist_ssl.storage.ranges import Ranges

# A row of tiles in a striped scene of 100,000 px fits.
_BYTES_OF_SEGMENTS = 2**27


def segment_cache() -> LruCache[np.ndarray]:
    """For the segments that were decoded last, which neighbouring tiles will need."""
    return LruCache(_BYTES_OF_SEGMENTS, lambda array: array.nbytes)


class Windows:
    """`offsets` and `lengths` are `(slices, planes, segments)`.

    A plane is a page, or one of its samples if it stores them apart.
    """

    def __init__(
        self,
        file: Ranges,
        page: Any,
        offsets: np.ndarray,
        lengths: np.ndarray,
        decoded: LruCache[np.ndarray],
    ) -> None:
        self._file, self.page, self._decoded = file, page, decoded
        self.size = width, height = page.imagewidth, page.imagelength
        strip = (width, min(page.rowsperstrip, height))
        self.segment = (page.tilewidth, page.tilelength) if page.is_tiled else strip
        self._samples = page.shaped[-1]
        grid = (math.ceil(height / self.segment[1]), math.ceil(width / self.segment[0]))
        # (slices, planes, rows, columns). A segment that was never written has the length 0.
        shape = (*offsets.shape[:2], *grid)
        self.offsets, self.lengths = offsets.reshape(shape), lengths.reshape(shape)
        self.channels = shape[1] * self._samples
        self.segment_bytes = self.segment[0] * self.segment[1] * self._samples * page.dtype.itemsize
        self._fill = tiff_tags.no_data(page) or 0
        self._file_type = page.dtype.newbyteorder(page.parent.byteorder)
        self.is_raw = (
            (page.compression, page.predictor, page.fillorder) == (1, 1, 1)
            and page.bitspersample == 8 * page.dtype.itemsize
            and not page.is_subsampled
        )
        if self.segment_bytes > MOST_BYTES and not self.is_raw:
            raise BadImage("it is compressed in pieces of over 256 MB. Save it as a tiled TIFF")
        if (self.offsets + self.lengths).max() > file.size:
            raise BadImage("it is truncated")

    def read(self, number: int, box: Box) -> np.ndarray:
        """`(H, W, C)` of that slice, as the file holds them."""
        left, top, right, bottom = box
        values = np.empty((bottom - top, right - left, self.channels), self.page.dtype)
        across, down = self.segment
        # Reading row by row pays where segments reach far beyond the box.
        if self.is_raw and (across > right - left or down > bottom - top):
            for plane in range(self.offsets.shape[1]):
                values[..., self._channels_of(plane)] = self._raw_rows(number, plane, box)
            return values
        for (plane, row, column), segment in self._segments(number, box).items():
            x, y = column * across - left, row * down - top
            window = values[max(y, 0) : y + down, max(x, 0) : x + across, self._channels_of(plane)]
            if segment is None:
                window[:] = self._fill
            else:
                window[:] = segment[max(-y, 0) : bottom - top - y, max(-x, 0) : right - left - x]
        return values

    def contents(self, number: int, rows: np.ndarray, columns: np.ndarray) -> list[bytes]:
        """What each of these segments stores, in all planes."""
        planes = zip(self.offsets[number], self.lengths[number], strict=True)
        parts = [
            self._file.read(starts[rows, columns], sizes[rows, columns]) for starts, sizes in planes
        ]
        return list(map(b"".join, zip(*parts, strict=True)))

    def _channels_of(self, plane: int) -> slice:
        return slice(plane * self._samples, (plane + 1) * self._samples)

    def _segments(self, number: int, box: Box) -> dict[tuple[int, int, int], np.ndarray | None]:
        """Those that the box touches, by plane, row and column."""
        left, top, right, bottom = box
        across, down = self.segment
        offsets, lengths = self.offsets[number], self.lengths[number]
        name = (self._file, self.page.offset, number)
        found = {
            (plane, row, column): self._decoded.get((name, (plane, row, column)))
            for plane in range(len(offsets))
            for row in range(top // down, math.ceil(bottom / down))
            for column in range(left // across, math.ceil(right / across))
        }
        missing = [place for place in found if found[place] is None and lengths[place]]
        if not missing:
            return found
        where = tuple(zip(*missing, strict=True))
        # A tile that is one whole segment has no neighbour that needs it.
        is_shared = (left % across, top % down, right - left, bottom - top) != (0, 0, across, down)
        parts = self._file.read(offsets[where], lengths[where])
        for place, content in zip(missing, parts, strict=True):
            found[place] = segment = self._decode(content, *place[1:])
            if is_shared:
                self._decoded.put((name, place), segment)
        return found

    def _decode(self, content: memoryview, row: int, column: int) -> np.ndarray:
        # The index tells only how much of a segment at the edge is filled.
        page, index = self.page, row * self.offsets.shape[3] + column
        tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
        return page.decode(bytes(content), index, **tables)[0][0]

    def _raw_rows(self, number: int, plane: int, box: Box) -> np.ndarray:
        """With no compression, only the box's own part of each row need be read."""
        left, top, right, bottom = box
        (across, down), pixel = self.segment, self._samples * self.page.dtype.itemsize
        columns = np.arange(left // across, math.ceil(right / across))
        firsts = np.maximum(left - columns * across, 0)
        widths = np.minimum(right - columns * across, across) - firsts
        rows, within = np.divmod(np.arange(top, bottom), down)
        # (columns, rows), which is their order in the file.
        segments = (number, plane, rows, columns[:, None])
        starts = self.offsets[segments] + (within * across + firsts[:, None]) * pixel
        lengths = np.broadcast_to(widths[:, None] * pixel, starts.shape)
        is_written = self.lengths[segments] > 0
        parts = self._file.read(starts[is_written], lengths[is_written])
        if not is_written.all():
            fill = np.full(across * self._samples, self._fill, self._file_type).view(np.uint8).data
            read, places = iter(parts), zip(is_written.flat, lengths.flat, strict=True)
            parts = [next(read) if written else fill[:length] for written, length in places]
        height = bottom - top
        in_rows = b"".join(part for row in range(height) for part in parts[row::height])
        return np.frombuffer(in_rows, self._file_type).reshape(height, right - left, -1)
