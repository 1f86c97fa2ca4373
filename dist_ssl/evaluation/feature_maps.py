"""Draws each scene's features as a map: a pixel for each tile, coloured by principal components."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dist_ssl.config.schema import Config
from dist_ssl.console import counted, say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.errors import UserError
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
from dist_ssl.evaluation.mosaics import Mosaic, Mosaics, Row, check_is_outside
from dist_ssl.storage.opening import open_store

_ROWS_FOR_COLOURS, _LEAST_SIDE_TO_SEE = 2**13, 768
_BLACK_AND_WHITE = (0.02, 0.98)


class FeatureMaps:
    """All scenes share one set of colours, so equal colours mean like tiles in any of them."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        assert config.eval.maps
        self._mosaics, self._samples = Mosaics(dataset), len(dataset)
        self._store = open_store(config.eval.maps, config.data)
        self._reader = PieceReader(ShardStore(config.data))
        check_is_outside(self._store, dataset, "maps")
        if not any(map(_is_flat, self._mosaics)):
            raise UserError(
                "eval.maps would have no effect: a map is drawn of a scene that data.tile cuts, "
                "and not of shards or volumes. Leave it out."
            )

    def draw(self, folder: EmbeddingFolder) -> None:
        colours_of, count = self._fit_colours(folder), 0
        for mosaic, rows in self._mosaics.rows(folder, "embedding"):
            if _is_flat(mosaic):
                self._write(mosaic, _drawn(mosaic, rows, colours_of))
                count += 1
        say(f"{self._store} holds the maps of {counted(count, 'scene')}.")

    def _fit_colours(self, folder: EmbeddingFolder) -> Callable[[np.ndarray], np.ndarray]:
        """It takes `(..., D)` features to `(..., 3)` uint8."""
        step, parts = -(-self._samples // _ROWS_FOR_COLOURS), []
        for table in folder.tables(["embedding"]):
            parts += table["embedding"][::step].to_pylist()
        sample = _unit(np.array(parts))
        mean = sample.mean(axis=0)
        _, vectors = np.linalg.eigh((sample - mean).T @ (sample - mean))
        axes = vectors[:, ::-1].take(range(3), axis=1, mode="clip")
        # Their signs are the solver's choice.
        axes *= np.sign(axes[np.abs(axes).argmax(axis=0), range(3)])
        low, high = np.quantile(sample @ axes, _BLACK_AND_WHITE, axis=0)

        def colours_of(features: np.ndarray) -> np.ndarray:
            shares = (_unit(features) @ axes - low) / (high - low).clip(min=1e-12)
            return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)

        return colours_of

    def _write(self, mosaic: Mosaic, colours: np.ndarray) -> None:
        side, stride = mosaic.tiling.side or 0, mosaic.tiling.stride or 0
        tags = []
        if place := mosaic.map_place(self._reader):
            # Each pixel is centred on its tile.
            margin = (side - stride) / 2
            tags = place.resampled((stride, stride), (margin, margin)).for_tifffile()
        tiff, png = io.BytesIO(), io.BytesIO()
        rgba: dict[str, Any] = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
        tifffile.imwrite(tiff, colours, metadata=None, extratags=tags, **rgba)
        zoom = -(-_LEAST_SIDE_TO_SEE // max(colours.shape[:2]))
        Image.fromarray(colours.repeat(zoom, axis=0).repeat(zoom, axis=1)).save(png, "PNG")
        self._store.put(f"{mosaic.name}.features.tif", tiff.getvalue())
        self._store.put(f"{mosaic.name}.features.png", png.getvalue())


def _is_flat(mosaic: Mosaic) -> bool:
    return bool(mosaic.tiling.side) and not mosaic.raster.slices


def _drawn(
    mosaic: Mosaic, rows: Iterator[Row], colours_of: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`(rows, columns, 4)` uint8, clear where a tile was left out."""
    colours = np.zeros((*mosaic.raster.grid(mosaic.tiling)[1:], 4), np.uint8)
    for row in rows:
        place = mosaic.tiling.number_at(row["y"]), mosaic.tiling.number_at(row["x"])
        colours[place] = *colours_of(np.array(row["embedding"])), 255
    return colours


def _unit(features: np.ndarray) -> np.ndarray:
    features = np.nan_to_num(features, posinf=0, neginf=0)
    return features / np.linalg.norm(features, axis=-1, keepdims=True).clip(min=1e-12)
