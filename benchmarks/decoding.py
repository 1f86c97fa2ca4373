"""From the bytes of deep TIFF tiles to their values, on one core."""

import io
from collections.abc import Callable

import numpy as np
import tifffile

from benchmarks.inputs import Inputs
from benchmarks.measure import interleave, ratio, seconds
from dist_ssl.data.decoding.images import Photo


def _tile(side: int, bands: int, compression: str | None) -> bytes:
    """12-bit values, with no metadata of tifffile's own, as GDAL writes them."""
    values = np.random.default_rng(0).normal(2000, 100, (side, side, bands)).astype(np.uint16)
    layout = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
    tifffile.imwrite(file := io.BytesIO(), values, compression=compression, **layout)
    return file.getvalue()


def _compare(side: int, bands: int, compression: str | None, count: int, repeats: int) -> dict:
    content = _tile(side, bands, compression)

    def rate(decode: Callable[[], np.ndarray]) -> Callable[[], float]:
        decode()
        return lambda: count / seconds(lambda: sum(decode().size for _ in range(count)))

    contenders = {
        "tifffile": rate(lambda: tifffile.imread(io.BytesIO(content), maxworkers=1)),
        "ours": rate(lambda: Photo(content).values()),
    }
    unit = f"tiles/s of {side} px and {bands} bands, {compression or 'uncompressed'}"
    return interleave(contenders, repeats + 2, unit)


def run(inputs: Inputs) -> None:
    for case in (
        (64, 13, None, 500),
        (256, 6, None, 300),
        (256, 6, "zlib", 30),
        (256, 6, "lzw", 20),
    ):
        ratio(_compare(*case, inputs.repeats), "ours", "tifffile", 0.9)
