"""Tiles of a made-up scene: how costs grow with its area, and speed beside shards and rasterio."""

import contextlib
import io
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import rasterio
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks.inputs import Inputs
from benchmarks.measure import interleave, ratio, seconds, spread
from dist_ssl.config.loading import build_config
from dist_ssl.config.schema import Config
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.loading.loader import Plan
from dist_ssl.data.loading.opening import Demand, Node, open_loader
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.data.views.geometry import RandomCrops
from dist_ssl.distributed.processes.ranks import Ranks

_SIDE, _TILE, _VIEW, _BATCH = 100_000, 256, 224, 64
# The side of the scene whose stored tiles a large one repeats, so that it fits a disk.
_PATTERN = 4096
_WARM_UP, _BATCHES = 8, 32
_ON_A_MAP = [(33550, "d", 3, (10, 10, 0), True), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True)]


class _Kind(NamedTuple):
    bands: int
    dtype: str
    compression: str
    stored_tile: int = _TILE


_KINDS = {
    "RGB, deflate": _Kind(3, "u1", "zlib"),
    "RGB, JPEG": _Kind(3, "u1", "jpeg"),
    "4 bands of 16 bits, deflate": _Kind(4, "u2", "zlib"),
    "RGB, deflate, stored in tiles of 512 px": _Kind(3, "u1", "zlib", 512),
}


def _options(kind: _Kind) -> dict:
    return {
        "tile": (kind.stored_tile, kind.stored_tile),
        "compression": kind.compression,
        "predictor": kind.compression == "zlib",
        "photometric": "rgb" if kind.bands == 3 else "minisblack",
        "planarconfig": "contig",
        "extratags": [*_ON_A_MAP, (42113, "s", 0, "0", True)],
        "metadata": None,
        "bigtiff": True,
    }


def _pattern(folder: Path, photos: list[Path], kind: _Kind) -> Path:
    """Photos side by side, deep ones with a sensor's noise. The first stored tile has no data."""
    count, random = _PATTERN // 512, np.random.default_rng(0)
    squares = [
        Image.open(photos[number % len(photos)]).convert("RGB").resize((512, 512))
        for number in range(count**2)
    ]
    rows = [np.hstack(squares[first : first + count]) for first in range(0, count**2, count)]
    values = np.vstack(rows).clip(min=1)[..., np.arange(kind.bands) % 3].astype(kind.dtype)
    if kind.dtype == "u2":
        values = 15 * values + random.integers(0, 32, values.shape, np.uint16)
    values[: kind.stored_tile, : kind.stored_tile] = 0
    tifffile.imwrite(folder / "pattern.tif", values, **_options(kind))
    return folder / "pattern.tif"


def _scene(pattern: Path, kind: _Kind, side: int) -> Path:
    """Its stored tiles are the pattern's, again and again. Its four corners have no data."""
    path, count = pattern.with_name(f"{side}.tif"), math.ceil(side / kind.stored_tile)
    with tifffile.TiffFile(pattern) as file:
        page = file.pages.first
        segments = file.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
        contents = [content for content, _ in segments]
    tiles = iter(contents + [b""] * (count**2 - len(contents)))
    tifffile.imwrite(
        path, tiles, shape=(side, side, kind.bands), dtype=kind.dtype, **_options(kind)
    )
    from_centre = np.abs(np.linspace(-1, 1, count))
    chosen = 1 + np.arange(count**2) % (len(contents) - 1)
    chosen[(from_centre[:, None] + from_centre).ravel() > 1.4] = 0
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = file.pages.first.tags[name]
            tag.overwrite(np.array(tag.value)[chosen].tolist())
    return path


def _config(source: Path) -> Config:
    data = {"train": str(source), "tile": _TILE, "workers": 1}
    return build_config({"data": data, "views": {"size": _VIEW}})


def _open(config: Config) -> Dataset:
    return open_dataset(Search(config.data.train, config.data), Ranks())


def _our_batches(source: Path) -> Iterator[object]:
    dataset = _open(config := _config(source))
    order = Order(dataset.counts, 0, _BATCH, config.data.lanes)
    cutter = RandomCrops(config.views, pixels=find_pixels(dataset, order, config).pixels)

    def plan(step: int) -> Plan:
        indices = order.indices(step, range(_BATCH))
        return Plan(indices, order.view_seeds(step, indices, 2))

    demand = Demand(map(plan, range(10**6)), _BATCH, lambda _: [0])
    with open_loader(dataset, demand, cutter, config.data, Node()) as loader:
        while True:
            yield loader.next().result()


class _Windows(torch.utils.data.Dataset):
    """The same tiles, and two crops of each with their flips."""

    def __init__(self, path: Path) -> None:
        dataset = _open(_config(path))
        numbers = np.random.default_rng(0).permutation(len(dataset))[: 2 * _BATCHES * _BATCH]
        self.path, self.file = path, None
        self.corners = [piece.box[:2] for piece in dataset.samples(numbers)]
        self.view = v2.Compose([v2.RandomResizedCrop(_VIEW), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.file = self.file or rasterio.open(self.path)
        values = self.file.read(window=rasterio.windows.Window(*self.corners[number], _TILE, _TILE))
        tile = torch.from_numpy(values if values.dtype == np.uint8 else values.astype(np.float32))
        return self.view(tile), self.view(tile)


def _rasterios_batches(path: Path) -> Iterator[object]:
    yield from torch.utils.data.DataLoader(_Windows(path), _BATCH, num_workers=1)


def _core_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def _rate(batches: Iterator[object]) -> float:
    """Tiles for each second of a core, in the worker and its parent together."""
    with contextlib.closing(batches):
        for _ in range(_WARM_UP):
            next(batches)
        start = _core_seconds()
        for _ in range(_BATCHES):
            next(batches)
        return _BATCHES * _BATCH / (_core_seconds() - start)


def _first_batch(path: Path) -> None:
    with contextlib.closing(_our_batches(path)) as batches:
        next(batches)


def growth(inputs: Inputs) -> None:
    kind = _KINDS["RGB, deflate"]
    pattern = _pattern(inputs.new_folder(), inputs.photo_files, kind)
    for side in (round(_SIDE / math.sqrt(10)), _SIDE):
        path, listings = _scene(pattern, kind, side), []
        for _ in range(inputs.repeats):
            os.utime(path)  # So that the cache does not know it.
            listings.append(seconds(partial(_open, _config(path))))
        starts = [seconds(partial(_first_batch, path)) for _ in range(inputs.repeats)]
        with contextlib.closing(_our_batches(path)) as batches:
            for _ in range(_BATCHES):
                next(batches)
            memory = max(child.memory_info().rss for child in psutil.Process().children())
        print(
            f"{side:,} px, {len(_open(_config(path))):,} tiles: the index is made in "
            f"{spread(listings, 2)} s, the first batch then comes in {spread(starts, 2)} s, and a "
            f"worker holds {memory / 1e6:.0f} MB"
        )


def speed(inputs: Inputs) -> None:
    for name, kind in _KINDS.items():
        folder = inputs.new_folder()
        pattern = _pattern(folder, inputs.photo_files, kind)
        scene = _scene(pattern, kind, _SIDE)
        with contextlib.redirect_stderr(io.StringIO()):
            pack(pattern, folder / "shards", 1000, None, settings=_config(pattern).data)
        contenders = {
            "the scene": lambda path=scene: _rate(_our_batches(path)),
            "shards": lambda path=folder / "shards": _rate(_our_batches(path)),
            "rasterio": lambda path=scene: _rate(_rasterios_batches(path)),
        }
        rates = interleave(contenders, inputs.repeats, f"tiles/s of {name}")
        ratio(rates, "the scene", "shards", 0.8)
        ratio(rates, "the scene", "rasterio", 2)
