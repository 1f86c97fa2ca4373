"""From JPEG or TIFF bytes to two views, on one core."""

import io

import numpy as np
import simplejpeg
import tifffile
import torch
from PIL import Image

from benchmarks.inputs import Inputs
from benchmarks.measure import interleave, ratio, seconds
from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.config.schema import Train, Views
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.views.colour import Augment, Normalise, draw_parameters
from dist_ssl.data.views.geometry import RandomCrops
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.models.backbones import IMAGENET_MEAN, IMAGENET_STD


def _compare(jpegs: list[bytes], size: int, blur: float, batch: int, repeats: int) -> dict:
    from lightly.transforms import SimCLRTransform

    views = Views(size=size, blur=(blur, blur))
    theirs, cutter = SimCLRTransform(size, gaussian_blur=blur), RandomCrops(views)
    hardware = Hardware(Train(), torch.device("cpu"))
    augment = Augment(
        views, Normalise(IMAGENET_MEAN, IMAGENET_STD, hardware.device, hardware.dtype)
    )
    batches = [jpegs[first : first + batch] for first in range(0, len(jpegs), batch)]
    crops = np.empty((2, batch, size, size, 3), np.uint8)

    def lightly() -> None:
        for part in batches:
            torch.utils.data.default_collate(
                [theirs(Image.open(io.BytesIO(jpeg)).convert("RGB")) for jpeg in part]
            )

    def ours(colour: bool) -> None:
        for part in batches:
            seeds = np.random.default_rng().integers(0, 2**62, (len(part), 2))
            for place, (jpeg, draws) in enumerate(zip(part, cutter.draws(seeds), strict=True)):
                crops[0, place], crops[1, place] = cutter.cut(Photo(jpeg), draws)
            for view in range(2 * colour):
                parameters = torch.from_numpy(draw_parameters(views, view, seeds[:, view])).float()
                augment(torch.from_numpy(crops[view, : len(part)]), parameters)

    def decoding() -> None:
        """Whole images to arrays, with no regard to EXIF or colour profiles."""
        for jpeg in jpegs:
            simplejpeg.decode_jpeg(jpeg)

    works = {
        "lightly": lightly,
        "ours": lambda: ours(True),
        "ours, host's part": lambda: ours(False),
        "decoding alone": decoding,
    }
    timed = {name: lambda work=work: len(jpegs) / seconds(work) for name, work in works.items()}
    return interleave(timed, repeats + 2, f"images/s at {size} px, fp32")


def _tile(photo: bytes, side: int, bands: int, compression: str) -> bytes:
    """12-bit values with a sensor's noise, which decides how well they compress."""
    colours = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((side, side)))
    noise = np.random.default_rng(0).integers(0, 32, (side, side, bands))
    file, values = io.BytesIO(), (15.0 * colours[..., np.arange(bands) % 3] + noise).astype("u2")
    layout = {"photometric": "minisblack", "planarconfig": "contig" if bands > 1 else None}
    tifffile.imwrite(file, values.squeeze(), compression=compression, predictor=True, **layout)
    return file.getvalue()


def compare_deep(
    photos: list[bytes], side: int, bands: int, compression: str, repeats: int
) -> None:
    tiles = [_tile(photo, side, bands, compression) for photo in photos]
    ranges = ((0, 4095),) * bands
    pixels = PixelFormat(False, False, "uint16", ("integer",), bands, ranges=ranges, colour=False)
    cutter = RandomCrops(Views(size=224), pixels=pixels)
    crops = np.empty((2, len(tiles), 224, 224, bands), np.uint16)

    def ours() -> None:
        seeds = np.random.default_rng().integers(0, 2**62, (len(tiles), 2))
        for place, (encoded, draws) in enumerate(zip(tiles, cutter.draws(seeds), strict=True)):
            crops[0, place], crops[1, place] = cutter.cut(Photo(encoded), draws)

    def bare() -> None:
        for encoded in tiles:
            tifffile.imread(io.BytesIO(encoded), maxworkers=1)

    works = {"decoding and two crops": ours, "tifffile alone": bare}
    timed = {name: lambda work=work: len(tiles) / seconds(work) for name, work in works.items()}
    unit = f"tiles/s of {side} px and {bands} band(s), {compression}"
    ratio(interleave(timed, repeats + 2, unit), *works, 0.8)


def run(inputs: Inputs) -> None:
    """Every contender gets the allocator that ranks and workers have."""
    with Hardware(Train(), torch.device("cpu")).tuned():
        _run(inputs)


def _run(inputs: Inputs) -> None:
    small = [path.read_bytes() for path in inputs.small_files[:2048]]
    ratio(_compare(small, 32, 0.0, 256, inputs.repeats), "ours", "lightly", 4)
    photos = [path.read_bytes() for path in inputs.photo_files[:64]] * 3
    rates = _compare(photos, 224, 0.5, 32, inputs.repeats)
    ratio(rates, "ours", "lightly", 2)
    ratio(rates, "ours, host's part", "lightly", 4)
    ratio(rates, "ours, host's part", "decoding alone", 0.85)
    for tile in ((256, 13, "lzw"), (256, 13, "zlib"), (512, 4, "zlib"), (1024, 1, "zlib")):
        compare_deep(photos[:16], *tile, inputs.repeats)
