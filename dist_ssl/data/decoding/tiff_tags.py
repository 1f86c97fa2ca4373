"""What the tags of a TIFF page say about the meaning of its values."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from dist_ssl.data.decoding.stored import Span, Stored, span_of

NO_DATA, _GDAL_METADATA = 42113, 42112
_OURS = "dist_ssl"


def no_data(page: Any) -> float | None:
    """GDAL's tag. tifffile's own reading of it gives 0 where there is none."""
    try:
        value = float(page.tags.valueof(NO_DATA, "nan").replace(",", "."))
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(page.dtype)
    if not np.isfinite(stored) or (page.dtype.kind != "f" and stored != value):
        return None
    return stored.item()


def calibration(page: Any, channels: int) -> np.ndarray | None:
    """`(2, C)`: each band's scale and offset as GDAL or ImageJ gives them, if they do anything."""
    if _GDAL_METADATA not in page.tags and not page.is_imagej:
        return None
    plain = np.array([[1.0], [0.0]]).repeat(channels, axis=1)
    found = plain.copy()
    items = re.findall(r"<Item([^<>]*)>([^<]*)<", page.tags.valueof(_GDAL_METADATA, ""))
    for attributes, text in items:
        named = dict(re.findall(r'(\w+)="([^"]*)"', attributes))
        if named.get("role") in ("scale", "offset"):
            row = 0 if named["role"] == "scale" else 1
            found[row, int(named["sample"])] = float(text)
    if page.is_imagej:
        fields = dict(re.findall(r"^(c[f01])=(.*)$", page.description, re.MULTILINE))
        if fields.get("cf") == "0":  # a straight line
            found[:] = [[float(fields["c1"])], [float(fields["c0"])]]
    is_usable = np.isfinite(found).all() and found[0].all()
    return found if is_usable and (found != plain).any() else None


def span(page: Any) -> Span | None:
    """Black and white by the bit depth. None for a GeoTIFF, whose bands are measurements."""
    if page.is_geotiff or not isinstance(bits := page.bitspersample, int):
        return None
    if page.is_ome and (significant := re.search(r'SignificantBits="(\d\d?)"', page.description)):
        bits = int(significant[1]) or bits
    return span_of(page.dtype, bits)


def description_of(stored: Stored) -> str:
    """For a copy that `pack` writes: what the source's header said that TIFF has no tag for."""
    return json.dumps({_OURS: {"span": stored.span, "is_scan": stored.is_scan}})


def as_described(stored: Stored, page: Any) -> Stored:
    """Add what `description_of` has written, if anything."""
    if page.description.startswith(f'{{"{_OURS}"'):
        with suppress(ValueError, LookupError, TypeError):
            said = json.loads(page.description)[_OURS]
            span = tuple(said["span"]) if said["span"] else None
            return stored._replace(span=span, is_scan=said["is_scan"])
    return stored
