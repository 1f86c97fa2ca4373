"""A mask's stored values. Nothing that changes how an image looks, such as a profile, applies."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from dist_ssl.config.mask_classes import COLOUR, NO_DATA, UNLABELLED, MaskClasses, text_of
from dist_ssl.data.decoding import npy, png, tiff, tiff_tags
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.decoding.limits import (
    BadImage,
    OtherFormat,
    check_values,
    faults_as_bad_image,
    open_with_pillow,
    without_log,
)
from dist_ssl.data.decoding.stored import upright
from dist_ssl.data.decoding.tiff_pages import find_image, open_tiff

_PILLOWS_FORMATS = ("PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG")
_JPEG_IN_TIFF = (6, 7)
_LOSSY = (
    "has a JPEG mask, whose compression has changed the values near every edge. Save the masks as "
    "PNG or TIFF."
)


class Mask(NamedTuple):
    # (H, W) whole numbers, as `config.mask_classes` describes them.
    codes: np.ndarray
    # If `codes` are places in a palette: the code of each of its colours.
    palette: np.ndarray | None = None

    def numbered(self, classes: MaskClasses) -> np.ndarray:
        """`(H, W)` uint8 class numbers. Raises OtherFormat for a value that is no class."""
        codes = self.codes
        if classes.by_colour and self.palette is not None:
            codes = self.palette[codes]
        present, known = self._replace(codes=codes).values(), np.array(classes.codes)
        if len(unknown := np.setdiff1d(present, known)):
            raise OtherFormat(
                f"has {text_of(unknown[0])} in its mask, which is none of the {len(classes)} "
                "classes. Mend the mask, or say what each value means in data.mask_classes."
            )
        numbers = np.array(classes.numbers, np.uint8)
        if codes.dtype == np.uint8:  # A look-up table is quicker than a search for each pixel.
            return numbers.take(known.searchsorted(np.arange(256)), mode="clip")[codes]
        return numbers[known.searchsorted(codes)]

    def values(self) -> np.ndarray:
        """The codes that it holds, ascending."""
        flat = self.codes.ravel()
        # Only the first pixel of each run of equal ones, which is far less to sort.
        return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def read_mask(source: bytes | Image.Image | np.ndarray) -> Mask:
    """Raises BadImage if it cannot be decoded, and OtherFormat if it cannot be a mask."""
    if isinstance(source, np.ndarray):
        return mask_of(source)
    try:
        with faults_as_bad_image():
            decoded = _of_pillow(source) if isinstance(source, Image.Image) else _decoded(source)
    except BadImage as reason:
        raise BadImage(f"its mask cannot be read ({reason})") from None
    if decoded is None:
        raise OtherFormat(_LOSSY)
    return mask_of(*decoded)


def mask_of(
    values: np.ndarray, no_data: float | None = None, palette: np.ndarray | None = None
) -> Mask:
    """`values` are `(H, W)` or `(H, W, C)` of any type, and `palette` is `(colours, 3)` uint8."""
    values = np.atleast_3d(values)
    # An alpha channel that is opaque everywhere says nothing.
    if values.shape[2] in (2, 4) and values[..., -1].min() == values[..., -1].max() >= 255:
        values = values[..., :-1]
    if values.shape[2] == 3 and values.dtype == np.uint8:
        return Mask(_colour_codes(values))
    if values.shape[2] not in (1, 3) or (values[..., 1:] != values[..., :1]).any():
        raise OtherFormat(
            f"has a mask of {values.shape[2]} channels, or with transparency. Save one channel, "
            "which holds each pixel's class number."
        )
    codes = _whole_numbers(values[..., 0], no_data)
    return Mask(codes, None if palette is None else _colour_codes(palette))


def mask_of_page(values: np.ndarray, page: Any) -> Mask:
    """`values` are a window of that TIFF page."""
    if page.compression in _JPEG_IN_TIFF:
        raise OtherFormat(_LOSSY)
    return mask_of(values, *_no_data_and_palette(page))


def encode_mask(mask: Mask) -> tuple[str, bytes]:
    """The extension and bytes of a file with this mask: a PNG if that can hold it, else a TIFF."""
    codes, file = mask.codes, io.BytesIO()
    if codes.min() < 0:
        Image.fromarray(codes.astype(np.int32)).save(file, "TIFF", compression="tiff_adobe_deflate")
        return "tiff", file.getvalue()
    if codes.max() >= COLOUR:
        image = Image.fromarray(colours_of(codes))
    else:
        image = Image.fromarray(codes.astype(np.uint8 if codes.max() < 256 else np.uint16))
    if mask.palette is not None:
        image.putpalette(colours_of(mask.palette).tobytes())
    image.save(file, "PNG")
    return "png", file.getvalue()


def prediction_png(numbers: np.ndarray, classes: MaskClasses) -> bytes:
    """`(H, W)` class numbers, in the values or colours of the masks that were trained on."""
    return encode_mask(Mask(classes.stored(numbers)))[1]


# The arguments of `mask_of`, or None for a lossy file.
_Decoded = tuple[np.ndarray, float | None, np.ndarray | None] | None


def _decoded(content: bytes) -> _Decoded:
    if content.startswith(npy.START):
        return np.load(io.BytesIO(content), allow_pickle=False).squeeze(), None, None
    if content.startswith(tiff.STARTS):
        with without_log("tifffile"):
            return _of_tiff(content)
    try:
        image = open_with_pillow(content, _PILLOWS_FORMATS)
    except Image.UnidentifiedImageError:
        return Photo(content).values(), None, None
    if image.format == "PNG" and image.tile[0].args in png.DEEP_CHANNELS:
        return Photo(content).values(), None, None  # Pillow would keep only the high bytes.
    return _of_pillow(image)


def _of_pillow(image: Image.Image) -> _Decoded:
    if image.format in ("JPEG", "MPO"):
        return None
    palette = None
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
    return np.asarray(ImageOps.exif_transpose(image)), None, palette


def _of_tiff(content: bytes) -> _Decoded:
    from tifffile import TIFF  # Late, as in `open_tiff`.

    (image, *_), _, size, channels = find_image(open_tiff(io.BytesIO(content)))
    page = image.keyframe
    check_values(size, channels, page.dtype)
    if channels != page.samplesperpixel:
        raise BadImage(f"it has {channels} pages")
    if page.compression in _JPEG_IN_TIFF:
        return None
    if page.compression not in TIFF.DECOMPRESSORS:  # LZW, if imagecodecs is not installed.
        return _of_pillow(open_with_pillow(content, ("TIFF",)))
    values = page.asarray(maxworkers=1)
    values = np.moveaxis(values, 0, -1) if page.axes == "SYX" else values
    return upright(values, page.tags.valueof(tiff.ORIENTATION, 1)), *_no_data_and_palette(page)


def _no_data_and_palette(page: Any) -> tuple[float | None, np.ndarray | None]:
    has_palette = page.colormap is not None and page.dtype == np.uint8
    palette = (page.colormap.T >> 8).astype(np.uint8) if has_palette else None
    return tiff_tags.no_data(page), palette


def _whole_numbers(values: np.ndarray, no_data: float | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.bool_:
        return (values != 0).view(np.uint8)  # Pillow stores True as 255.
    unknown = ~np.isfinite(values) | (values < 0)
    # Masks often inherit a no-data tag of 0 from their images, and there 0 is a class.
    if no_data is not None and no_data > UNLABELLED:
        unknown |= values == no_data
    values = np.where(unknown, 0, values)
    if (values % 1).any() or values.max() >= 2**16:
        raise OtherFormat(
            "has a mask whose values are not whole numbers up to 65535. Save each pixel's class "
            "number, and resize masks only by their nearest pixel."
        )
    return np.where(unknown, NO_DATA, values.astype(np.int32))


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    """`(..., 3)` uint8 to `(...)`."""
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def colours_of(codes: np.ndarray) -> np.ndarray:
    """The inverse of `_colour_codes`."""
    shifted = codes[..., None] >> np.array([16, 8, 0])
    return np.where(codes[..., None] >= COLOUR, shifted, codes[..., None]).astype(np.uint8)
