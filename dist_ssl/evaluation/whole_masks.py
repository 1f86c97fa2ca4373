"""Puts the predicted masks of tiles and slices together, as a GeoTIFF or a NIfTI file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from dist_ssl.config.mask_classes import UNLABELLED, MaskClasses
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.pieces import Kind, Tiling
from dist_ssl.data.decoding import dicom, nifti, tiff_tags
from dist_ssl.data.decoding.anatomy import OF_A_STACK
from dist_ssl.data.decoding.blank import pixels_with_data
from dist_ssl.data.decoding.masks import colours_of, read_mask
from dist_ssl.data.decoding.scene import Scene
from dist_ssl.evaluation.mosaics import Mosaic, Row

# The column in which a piece's mask waits, as a PNG file.
COLUMN = "mask_png"
_SIDE, _COLUMNS_AT_ONCE = 256, 4096
_LONGEST_SIDE_IN_NIFTI, _MOST_VOXELS = 2**15 - 1, 2**31


class _Tile(NamedTuple):
    slice: int
    left: int
    top: int
    numbers: np.ndarray


def ending_of(mosaic: Mosaic) -> str:
    """A stack that is too large for NIfTI stays a TIFF."""
    raster = mosaic.raster
    voxels = math.prod(raster.size) * raster.slices
    is_small = max(raster.size) <= _LONGEST_SIDE_IN_NIFTI and voxels <= _MOST_VOXELS
    return ".nii.gz" if raster.slices and (is_small or raster.kind != Kind.SCENE) else ".tif"


def write_mask(
    path: Path, mosaic: Mosaic, rows: Iterator[Row], classes: MaskClasses, reader: PieceReader
) -> None:
    tiles = (_tile_of(row, classes) for row in rows)
    values = _values_of(classes)
    is_scene = mosaic.raster.kind == Kind.SCENE
    scene = reader.scene(mosaic.file, mosaic.tiling.level) if is_scene else None
    bands = (values[band] for band in _bands(mosaic, tiles, scene))
    if ending_of(mosaic) == ".tif":
        _write_tiff(path, mosaic, bands, classes, reader)
    else:
        volume = np.concatenate(list(bands)).reshape(-1, *mosaic.raster.size[::-1])
        path.write_bytes(_as_nifti(volume, mosaic, reader))


def _tile_of(row: Row, classes: MaskClasses) -> _Tile:
    numbers = read_mask(row[COLUMN]).numbered(classes)
    return _Tile(row["slice"] or 0, row["x"] or 0, row["y"] or 0, numbers)


def _values_of(classes: MaskClasses) -> np.ndarray:
    """`(256,)`: what is written for each class number, and last for a pixel that has none."""
    codes = np.arange(len(classes)) if classes.by_colour else np.array(classes.stored_codes)
    dtype = np.min_scalar_type(codes.max())
    unused = np.setdiff1d(np.arange(np.iinfo(dtype).max + 1), codes)
    values = np.full(UNLABELLED + 1, UNLABELLED if UNLABELLED in unused else unused[-1], dtype)
    values[: len(codes)] = codes
    return values


def _bands(mosaic: Mosaic, tiles: Iterator[_Tile], scene: Scene | None) -> Iterator[np.ndarray]:
    """Class numbers, some rows at a time. Only the tiles that a band touches are in memory."""
    (width, height), coming = mosaic.raster.size, next(tiles, None)
    for number in range(max(1, mosaic.raster.slices)):
        touching: list[_Tile] = []
        for top in range(0, height, _SIDE):
            touching = [tile for tile in touching if tile.top + len(tile.numbers) > top]
            while coming and (coming.slice, coming.top) < (number, top + _SIDE):
                touching.append(coming)
                coming = next(tiles, None)
            band = np.full((min(_SIDE, height - top), width), UNLABELLED, np.uint8)
            for tile in touching:
                _paste(band, top, tile, mosaic)
            if scene:
                _clear_gaps(band, top, scene, number, mosaic.tiling)
            yield band


def _clear_gaps(band: np.ndarray, top: int, scene: Scene, number: int, tiling: Tiling) -> None:
    """A model gives a class even to the pixels of a tile that have no data."""
    for left in range(0, band.shape[1], _COLUMNS_AT_ONCE):
        part = band[:, left : left + _COLUMNS_AT_ONCE]
        if (part != UNLABELLED).any():
            box = (left, top, left + part.shape[1], top + len(part))
            part[~pixels_with_data(scene, number, box, tiling.no_data)] = UNLABELLED


def _paste(band: np.ndarray, top: int, tile: _Tile, mosaic: Mosaic) -> None:
    """Where tiles overlap, each pixel comes from the one whose centre is nearest."""
    (width, height), skipped = mosaic.raster.size, max(0, top - tile.top)
    numbers = tile.numbers[skipped : top + len(band) - tile.top]
    window = band[tile.top + skipped - top :][: len(numbers), tile.left :][:, : numbers.shape[1]]
    is_taken = window == UNLABELLED
    first_row = max(0, _half_overlap(tile.top, height, mosaic.tiling) - skipped)
    is_taken[first_row:, _half_overlap(tile.left, width, mosaic.tiling) :] = True
    np.copyto(window, numbers, where=is_taken)


def _half_overlap(start: int, length: int, tiling: Tiling) -> int:
    """Of the tile that starts there with the one before it."""
    if not start:
        return 0
    _, end = tiling.span(tiling.number_at(start) - 1, length)
    return max(0, end - start) // 2


def _write_tiff(
    path: Path,
    mosaic: Mosaic,
    bands: Iterator[np.ndarray],
    classes: MaskClasses,
    reader: PieceReader,
) -> None:
    (width, height), slices = mosaic.raster.size, mosaic.raster.slices
    values, place = _values_of(classes), mosaic.map_place(reader)
    tags = [(tiff_tags.NO_DATA, "s", 0, str(values[UNLABELLED]), True)]
    palette = None
    if classes.by_colour:
        palette = np.zeros((3, 256), np.uint16)
        palette[:, : len(classes)] = 257 * colours_of(np.array(classes.stored_codes)).T.astype(int)
    tifffile.imwrite(
        path,
        (band[:, left : left + _SIDE] for band in bands for left in range(0, width, _SIDE)),
        shape=(slices, height, width) if slices else (height, width),
        dtype=values.dtype,
        bigtiff=width * height * max(1, slices) * values.itemsize > _MOST_VOXELS,
        photometric="minisblack" if palette is None else "palette",
        colormap=palette,
        tile=(_SIDE, _SIDE),
        compression="zlib",
        metadata={"axes": "ZYX"} if slices else None,
        extratags=[*tags, *(place.for_tifffile() if place else ())],
        maxworkers=1,
    )


def _as_nifti(volume: np.ndarray, mosaic: Mosaic, reader: PieceReader) -> bytes:
    """`volume` is upright, `(slices, H, W)`."""
    raster = mosaic.raster
    if raster.kind == Kind.VOLUME:
        with reader.ranges(mosaic.file).open() as stream:
            if not dicom.is_dicom(stream.read(dicom.START_BYTES)):
                return nifti.Nifti(stream).file_of(volume)
    times = np.stack(np.split(volume, raster.slices // raster.depth), axis=3)
    if raster.steps:  # NIfTI's slices are evenly spaced, so each takes the nearest of these.
        wanted = np.arange(round(raster.steps[-1]) + 1)
        times = times[np.abs(wanted[:, None] - np.array(raster.steps)).argmin(axis=1)]
    affine = OF_A_STACK if raster.kind == Kind.SCENE else np.reshape(raster.affine or (), (4, 4))
    return nifti.file_of(times if times.shape[3] > 1 else times[..., 0], affine)
