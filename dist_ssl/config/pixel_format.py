"""The one form that all images of a run take. It is saved with the run and with every export."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dist_ssl.config.releases import FORMAT_VERSION, Behaviour

Range = tuple[float, float]


@dataclass(frozen=True)
class PixelFormat:
    # 8-bit grey and colour images, as a viewer shows them. The defaults below are theirs.
    photos: bool = True
    # Any other image is taken as a viewer shows it too, and is not refused.
    takes_any: bool = False
    # Of the views: uint8, uint16, int16 or float32.
    dtype: str = "uint8"
    # Those of `kind_of` that a file may have.
    kinds: tuple[str, ...] = ("8-bit",)
    # A file's channels, without transparency, and which of them are used.
    stored_channels: int = 3
    bands: tuple[int, ...] | None = None
    # Values that stand for no data in every file. Such pixels take the low end of their range.
    no_data: tuple[float, ...] = ()
    # For each channel, the values that map to 0 and 1. What they map to is clipped to `limits`.
    ranges: tuple[Range, ...] = ((0, 255),) * 3
    limits: Range = (0, 1)
    # Whether the channels are red, green and blue.
    colour: bool = True
    # The name of an image that has this format.
    example: str = field(default="", compare=False)
    # Values of a saturated sensor, far above the range. They become as bright as an image gets.
    ceilings: tuple[float, ...] = ()
    # A file whose header gives other values for black and white is brought to these.
    span: Range | None = None
    # Each file's own range is mapped to 0 and 1 first.
    per_file: bool = False
    # Whether grey and RGB files may stand for each other.
    mixes_grey: bool = True
    # The format version by which files are read. 2 stands for 1 too.
    rules: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, fields: dict[str, Any] | None) -> Self:
        """What was saved without a format saw every image as a viewer shows it."""
        if fields is None:
            return cls(takes_any=True, rules=2)
        return cls(**{key: _with_tuples(value) for key, value in ({"rules": 2} | fields).items()})

    @property
    def is_former(self) -> bool:
        """Begun by version 0.2.0 or earlier, whose reading of each file it keeps."""
        return not Behaviour(self.rules).trusts_files

    @property
    def per_volume(self) -> bool:
        """Whether a file's tiles or slices share one range."""
        return self.per_file and Behaviour(self.rules).cuts_volumes

    @property
    def channels(self) -> int:
        return len(self.ranges)

    @property
    def pixel_bytes(self) -> int:
        return self.channels * np.dtype(self.dtype).itemsize

    def taking_any(self, as_photos: bool) -> Self:
        """Under `data.as_photos`, which a run on photos may turn on at any time."""
        return replace(self, takes_any=True) if as_photos and self.photos else self

    def with_levels_of(self, trained: "PixelFormat") -> Self:
        """With the ranges that some weights know, for the same bands."""
        span = trained.span if self.span and trained.span else self.span
        dtype = self.dtype if span == self.span else "float32"
        return replace(self, ranges=trained.ranges, limits=trained.limits, span=span, dtype=dtype)

    def storable(self, values: Any) -> np.ndarray:
        """The nearest values of the views' type."""
        if self.dtype != "float32":
            bounds = np.iinfo(self.dtype)
            values = np.rint(values).clip(bounds.min, bounds.max)
        return np.asarray(values, self.dtype)


PHOTOS = PixelFormat()
KINDS = _EIGHT_BIT, _INTEGER, _FLOAT = "8-bit", "integer", "floating-point"


def kind_of(dtype: np.dtype) -> str:
    """Files of different kinds seldom have their values on one scale."""
    if dtype == np.uint8:
        return _EIGHT_BIT
    return _FLOAT if dtype.kind == "f" else _INTEGER


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
