"""A GeoTIFF's place on the map, and that of a resampled copy."""

from typing import Any, NamedTuple, Self

import numpy as np

_SCALE, _TIE_POINTS, _MATRIX = 33550, 33922, 34264
_KEYS, _NUMBERS_OF_KEYS, _TEXTS_OF_KEYS = 34735, 34736, 34737
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2


class MapPlace(NamedTuple):
    """The GeoTIFF tags by their codes. Those that name the coordinate system are only copied."""

    tags: dict[int, Any]

    @classmethod
    def of(cls, page: Any) -> Self | None:
        codes = (_SCALE, _TIE_POINTS, _MATRIX, _KEYS, _NUMBERS_OF_KEYS, _TEXTS_OF_KEYS)
        tags = {code: page.tags.valueof(code) for code in codes if code in page.tags}
        return cls(tags) if _TIE_POINTS in tags or _MATRIX in tags else None

    def transform(self) -> np.ndarray | None:
        """`(3, 3)`: takes x, y and 1, from the image's corner, to the map.

        None if the file has only ground control points.
        """
        if _SCALE in self.tags and _TIE_POINTS in self.tags:
            across, down = self.tags[_SCALE][:2]
            down = -abs(down)  # As GDAL reads it.
            column, row, _, x, y = np.ravel(self.tags[_TIE_POINTS])[:5]
            stored = np.array([[across, 0, x - column * across], [0, down, y - row * down]])
        elif _MATRIX in self.tags:
            stored = np.reshape(self.tags[_MATRIX], (4, 4))[:2, [0, 1, 3]]
        else:
            return None
        return np.vstack([stored, [0, 0, 1]]) @ self._from_corner()

    def resampled(self, scale: tuple[float, float], corner: tuple[float, float] = (0, 0)) -> Self:
        """For an image that begins at `corner`, and whose pixels are `scale` of these."""
        if (scale, corner) == ((1, 1), (0, 0)):
            return self
        to_old = np.array([[scale[0], 0, corner[0]], [0, scale[1], corner[1]], [0, 0, 1]])
        shift = self._from_corner()
        tags = {code: value for code, value in self.tags.items() if code >= _KEYS}
        if (transform := self.transform()) is None:
            points = np.array(self.tags[_TIE_POINTS], float).reshape(-1, 6)
            to_new = shift @ np.linalg.inv(shift @ to_old)
            points[:, :2] = points[:, :2] @ to_new[:2, :2].T + to_new[:2, 2]
            return type(self)(tags | {_TIE_POINTS: points})
        matrix = np.diag([0.0, 0, 0, 1])
        matrix[:2, [0, 1, 3]] = (transform @ to_old @ np.linalg.inv(shift))[:2]
        return type(self)(tags | {_MATRIX: matrix})

    def for_tifffile(self) -> list[tuple[Any, ...]]:
        """As its `extratags`."""
        written: list[tuple[Any, ...]] = []
        for code, value in self.tags.items():
            if code == _TEXTS_OF_KEYS:
                text = value if isinstance(value, bytes) else value.encode()
                written.append((code, "s", 0, text, True))
            else:
                numbers = np.ravel(value).tolist()
                written.append((code, "H" if code == _KEYS else "d", len(numbers), numbers, True))
        return written

    def _from_corner(self) -> np.ndarray:
        """`(3, 3)`: some files count from the centre of their first pixel."""
        keys = self.tags.get(_KEYS, ())
        values = dict(zip(keys[4::4], keys[7::4], strict=False))
        half = -0.5 if values.get(_RASTER_TYPE) == _PIXEL_IS_POINT else 0
        return np.array([[1, 0, half], [0, 1, half], [0, 0, 1]])
