"""The colours that a viewer shows for a Pillow image: its profile and transparency applied."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from dist_ssl.data.decoding.limits import OtherFormat
from dist_ssl.data.decoding.stored import UINT8, Stored, rescaled

_GREY_STEPS = {"L;2": 85, "L;4": 17}


def as_viewed(image: Image.Image, stored_mode: str) -> Image.Image:
    """Any mode to sRGB on white. `stored_mode` is how a PNG file held its pixels."""
    if image.mode == "RGB" and "transparency" not in image.info and not rgb_transform(image):
        return image
    profile = image.info.get("icc_profile")
    if image.mode in ("La", "RGBa"):  # colours that are multiplied by their alpha
        image = image.convert(image.mode.upper())
    alpha = _alpha(image, stored_mode)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        scaled = values * 255 / max(1.0, float(values.max()))
        image = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    elif image.mode == "P" and alpha is not None:
        image = image.convert("RGBA")
    if image.mode != "CMYK":
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode) if profile else None
    image = transform.apply(image) if transform else image.convert("RGB")
    image.info.clear()
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def image_of(values: np.ndarray, stored: Stored, profile: bytes | None) -> Image.Image:
    """`(H, W, C)` of any type to 8 bits. If the header has no span, the values' own is used."""
    if stored.colours not in (1, 3):
        raise OtherFormat(
            f"has {stored.channels} channels, which no viewer shows as a photo. Remove it, or "
            "train a model on such images alone, without data.as_photos."
        )
    if stored.dtype != UINT8 or stored.span not in (None, (0, 255)):
        is_known = np.isfinite(values) & (values != stored.no_data)
        known = values[is_known] if is_known.any() else np.zeros(1)
        low, high = float(known.min()), float(known.max())
        is_unit = stored.dtype.kind == "f" and low >= 0 and high <= 1
        own_span = (0, 1) if is_unit else (low, max(high, low + 1))
        span = stored.span or own_span
        levels = rescaled(np.where(is_known, values, span[0]), span, (0, 255))
        values = np.rint(levels.clip(0, 255)).astype(np.uint8)
    image = Image.fromarray(values[..., 0] if stored.channels == 1 else values)
    if profile:
        image.info["icc_profile"] = profile
    return image


def rgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """From the image's colour profile to sRGB. None if that would change nothing."""
    profile = image.info.get("icc_profile")
    return _to_srgb(profile, "RGB") if profile else None


def _alpha(image: Image.Image, stored_mode: str) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    if image.mode not in ("L", "RGB", "I", "I;16"):
        return image.convert("RGBA").getchannel("A")
    # A colour that stands for transparency is given in the file's bits, not the decoded ones.
    colour = np.array(image.info["transparency"]) * _GREY_STEPS.get(stored_mode, 1)
    colour = colour >> 8 if stored_mode == "RGB;16B" else colour
    shown = (np.atleast_3d(np.asarray(image)) != colour).any(axis=2)
    return Image.fromarray(shown.astype(np.uint8) * 255)


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
