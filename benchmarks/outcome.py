"""What the check of the outcome adds to a launch."""

import contextlib
import io
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image

from benchmarks.inputs import Inputs
from benchmarks.measure import seconds, spread, verdict
from dist_ssl.config.loading import build_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.data_check import check_training
from dist_ssl.models.backbones import BackboneSpec

_MOST_SECONDS = 2


def _written(folder: Path, photos: list[Path], count: int, side: int, bands: int) -> Path:
    """JPEG photos if there are no `bands`, and else 12-bit TIFF files with a sensor's noise."""
    folder.mkdir()
    for number in range(count):
        image = Image.open(photos[number % len(photos)]).convert("RGB").resize((side, side))
        if not bands:
            image.save(folder / f"{number}.jpg", quality=95)
            continue
        noise = np.random.default_rng(number).integers(0, 32, (side, side, bands), np.uint16)
        values = 15 * np.asarray(image, np.uint16)[..., np.arange(bands) % 3] + noise
        layout = {"photometric": "minisblack", "planarconfig": "contig" if bands > 1 else None}
        tifffile.imwrite(folder / f"{number}.tif", values.squeeze(), compression="zlib", **layout)
    return folder


def _time(name: str, source: Path, repeats: int) -> None:
    config, world = build_config({"data": {"train": str(source)}}), World(torch.device("cpu"))
    dataset = open_dataset(Search([str(source)], config.data), world)
    order = Order(dataset.counts, 0, 4, 4)
    pixels, mean, std = find_pixels(dataset, order, config)
    spec = BackboneSpec("resnet50", 224, {}, mean, std, pixels=pixels)
    with contextlib.redirect_stderr(io.StringIO()):
        times = [
            seconds(lambda: check_training(dataset, order, spec, config, world))
            for _ in range(repeats)
        ]
    met = verdict(max(times) < _MOST_SECONDS)
    print(f"{name}: {spread(times, 2)} s; target {_MOST_SECONDS}: {met}")


def run(inputs: Inputs) -> None:
    photos, scratch = inputs.photo_files, inputs.scratch
    ordinary = _written(scratch / "ordinary", photos, 64, 500, 0)
    pack(ordinary, scratch / "packed", 8, None)
    for name, source in {
        "64 photos of 500 px": ordinary,
        "the same in shards": scratch / "packed",
        "16 photos of 3,500 px": _written(scratch / "large", photos, 16, 3500, 0),
        "64 tiles of 256 px and 13 bands": _written(scratch / "tiles", photos, 64, 256, 13),
        "16 X-rays of 3,000 px": _written(scratch / "x-rays", photos, 16, 3000, 1),
    }.items():
        _time(name, source, inputs.repeats)
