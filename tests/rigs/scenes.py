"""Made-up scenes, slides and volumes, and their samples as the loader reads them."""

import re
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import rasterio
import tifffile
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from dist_ssl.config.pixel_format import KINDS, PixelFormat
from dist_ssl.config.releases import FORMAT_VERSION
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.decoding.images import BadImage
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import NoViews
from dist_ssl.data.views.pixels import conformed
from dist_ssl.evaluation import holdout
from tests.rigs import catalogue
from tests.rigs.servers import Loopback

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def noise(shape, dtype="u1", seed=0, high=200):
    """No value is 0, which the tests take for no data."""
    return np.random.default_rng(seed).integers(1, high, shape).astype(dtype)


def write_scene(path, values, transform=TRANSFORM, overviews=(), tags=None, **profile):
    """`(H, W, C)` as GDAL writes it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    height, width, count = np.atleast_3d(values).shape
    shape = {"width": width, "height": height, "count": count, "dtype": values.dtype}
    with rasterio.open(
        path, "w", crs="EPSG:32633", transform=transform, **shape, **profile
    ) as file:
        file.update_tags(**tags or {})
        file.write(np.atleast_3d(values).transpose(2, 0, 1))
        file.build_overviews(overviews) if overviews else None
    return path


def write_slide(path, values, **options):
    """An SVS file with a thumbnail, a level of a quarter of the size, and a label."""
    description = "Aperio Image Library v10\n|AppMag = 20|MPP = 0.5"
    tiled = {"tile": (48, 48), "description": description, "metadata": None, **options}
    with tifffile.TiffWriter(path) as file:
        file.write(values, **tiled)
        file.write(values[::16, ::16], description=description, metadata=None)
        file.write(values[::4, ::4], **tiled)
        file.write(noise((20, 30, 3)), description="Aperio\nlabel", metadata=None, subfiletype=1)
    return path


def write_volume(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine, dtype=voxels.dtype)
    nibabel.save(image, path)
    return path


def as_viewed(voxels):
    """Voxels towards the right, the front and the head, to slices as a radiologist views them."""
    return np.stack([np.rot90(plane)[:, ::-1] for plane in np.moveaxis(voxels, 2, 0)])


def write_dicom(path, values, series="1.2.3", **fields):
    """`(H, W)` or `(frames, H, W)`."""
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    file.SOPClassUID, file.SeriesInstanceUID, file.Modality = uid.MRImageStorage, series, "MR"
    file.set_pixel_data(values, "MONOCHROME2", 8 * values.itemsize)
    file.update(fields)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def write_series(
    folder, slices, series="1.2.3", heights=None, axes=(1, 0, 0, 0, 1, 0), ending=".dcm"
):
    """From the feet up. Neither the files' names nor their numbers give that order."""
    heights = 3.0 * np.arange(len(slices)) if heights is None else heights
    numbers = np.random.default_rng(0).permutation(len(slices)).tolist()
    for values, height, number in zip(slices, heights, numbers, strict=True):
        place = {"ImagePositionPatient": [-20, -30, height], "ImageOrientationPatient": list(axes)}
        path = Path(folder, f"IM{number}{ending}")
        write_dicom(path, values, series, InstanceNumber=number, PixelSpacing=[2, 0.5], **place)
    return folder


def pieces(source, **data):
    opened = catalogue.dataset(source, groups=False, **data)
    return opened.samples(np.arange(len(opened)))


def reader(**data):
    return PieceReader(ShardStore(catalogue.settings(**data)))


def values(source, **data):
    """Each sample's `(H, W, C)`."""
    reading = reader(**data)
    return [reading.photo(piece).values() for piece in pieces(source, **data)]


def as_read(opened, rules=FORMAT_VERSION, **data):
    """By path and place, in their order: each good sample's view under `per_file`, and its mask."""
    reading = Reader(ShardStore(catalogue.settings(**data)), NoViews(), describe=True)
    found = {}

    def keep(_, images):
        ((meta, open_image, open_mask),) = images
        with suppress(BadImage):
            photo, mask = open_image(False), open_mask()
            channels = photo.stored.channels
            ranges = {"stored_channels": channels, "ranges": ((0, 1),) * channels, "colour": False}
            pixels = PixelFormat(
                False, dtype="float32", kinds=KINDS, per_file=True, rules=rules, **ranges
            )
            found[meta.path, meta.place] = conformed(photo, pixels).array(), mask and mask.codes

    reading._read_stored(opened.samples(np.arange(len(opened))), np.zeros(len(opened), int), keep)
    return found


def held_out(opened):
    """Whether each sample is in the fifth that is scored."""
    numbers = np.arange(len(opened))
    reading = Reader(ShardStore(catalogue.settings()), NoViews(), describe=True)
    metadata = reading.read(opened.samples(numbers), numbers[:, None], [])
    return holdout.held_out(0 * numbers, holdout.units_of(metadata, numbers))


class RangeServer(Loopback):
    """Counts the bytes that it sends. The next requests for a range meet `faults`, by status."""

    def __init__(self, folder):
        self.folder, self.sent, self.faults = Path(folder), 0, []
        super().__init__()

    def answer(self, request):
        path = self.folder / request.path.lstrip("/").partition("?")[0]
        if not path.is_file():
            return request.reply(404)
        content, version = path.read_bytes(), [("ETag", path.stat().st_mtime_ns)]
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if wanted and self.faults:
            return request.reply(self.faults.pop())
        if wanted:
            content = content[int(wanted[1]) : int(wanted[2]) + 1]
        self.sent += len(content) if request.command == "GET" else 0
        return request.reply(206 if wanted else 200, content, version)
