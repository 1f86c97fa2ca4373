"""Finds a new run's pixel format, from its settings and a fixed sample of its data."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.config.pixel_format import KINDS, PHOTOS, PixelFormat, Range, kind_of
from dist_ssl.config.schema import Config
from dist_ssl.decoding.bands import behaves_like_transparency
from dist_ssl.decoding.images import Photo
from dist_ssl.errors import UserError
from dist_ssl.loading.order import Order
from dist_ssl.loading.sampling import look_at, spread_indices, spread_shards
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.initial import Found
from dist_ssl.randomness import mix
from dist_ssl.views import levels
from dist_ssl.views.pixels import OtherFormat, as_floats, check_fits, in_channels

_GLANCE, _IMAGES, _MOST_DECODED_BYTES = 16, 256, 2**31
_PIXELS_OF_AN_IMAGE, _VALUES_OF_AN_IMAGE = 2048, 2**15
# A range that was found is no limit: bright things are rare and real. Far below it, nothing is.
_WIDE_LIMITS = (-1, 16)


class _Image(NamedTuple):
    dtype: np.dtype
    nbytes: int
    # (N, C) float32: some of its pixels, with NaN for no data.
    pixels: np.ndarray
    is_dicom: bool
    maybe_alpha: bool
    # Its vote on whether the run's images have a measured band where transparency could be.
    alpha_is_data: bool | None


def find_pixels(dataset: Dataset, order: Order, config: Config) -> Found:
    data, wish = config.data, config.views.colour
    is_set = data.bands is not None or data.value_range != "auto"
    photos = replace(PHOTOS, colour=wish is not False).taking_any(data.as_photos)
    if data.as_photos and is_set:
        raise UserError("data.as_photos takes no data.bands or data.value_range. Choose either.")
    if data.as_photos:
        return Found(photos)
    if not is_set and (example := _example_of_photos(dataset, order, config)):
        return Found(replace(photos, example=example))
    if not (images := _sample(dataset, config)):
        return Found(photos)  # The loader says why nothing can be read.
    pixels, parts = _as_stored(images, config)
    is_8_bit = pixels.kinds == PHOTOS.kinds
    if is_8_bit and pixels.stored_channels in (1, 3) and not is_set:
        return Found(replace(photos, example=pixels.example))
    sample = np.concatenate([in_channels(it, pixels) for it in parts])
    markers = levels.no_data_markers(sample)
    sample[np.isin(sample, markers)] = np.nan
    pixels = _with_ranges(replace(pixels, no_data=tuple(markers)), sample, config)
    mean, std = levels.moments(sample, pixels.ranges)
    return Found(pixels, mean, std)


def _example_of_photos(dataset: Dataset, order: Order, config: Config) -> str | None:
    """Photos need no sample, so look only at some headers in the shard that is read first."""

    def is_photo(photo: Photo, _: int) -> bool:
        stored = photo.stored
        return stored.plain and not (
            stored.maybe_alpha and behaves_like_transparency(photo.values()) is not True
        )

    usable = np.array([bool(it.count) and not it.skipped for it in dataset.shards])
    first = next(order.stand_ins(0, int(order.indices(0, range(1))[0]), usable))
    indices = spread_indices(dataset, dataset.shard_numbers(np.array([first])), _GLANCE)
    seen = dict(look_at(dataset, indices, config, is_photo))
    return next(iter(seen), None) if all(seen.values()) else None


def _sample(dataset: Dataset, config: Config) -> dict[str, _Image]:
    def look(photo: Photo, index: int) -> _Image:
        stored, values = photo.stored, photo.values()
        height, width, channels = values.shape
        count = min(_PIXELS_OF_AN_IMAGE, _VALUES_OF_AN_IMAGE // channels, height * width)
        places = np.arange(count)
        if count < height * width:
            places = (mix(index, places) % np.uint64(height * width)).astype(np.int64)
        pixels = as_floats(values[places // width, places % width], stored.no_data)
        vote = behaves_like_transparency(values) if stored.maybe_alpha else channels not in (2, 4)
        is_data = None if vote is None else not vote
        return _Image(
            values.dtype, values.nbytes, pixels, photo.format == "DCM", stored.maybe_alpha, is_data
        )

    images, decoded = {}, 0
    indices = spread_indices(dataset, spread_shards(dataset, _IMAGES), _IMAGES)
    with closing(look_at(dataset, indices, config, look)) as found:
        for name, image in found:
            images[name] = image
            if (decoded := decoded + image.nbytes) > _MOST_DECODED_BYTES:
                break
    return images


def _as_stored(images: dict[str, _Image], config: Config) -> tuple[PixelFormat, list[np.ndarray]]:
    """What the images agree on, and each one's pixels without transparency."""
    data, every = config.data, images.values()
    votes = Counter(it.alpha_is_data for it in every)
    alpha_is_data = votes[True] > votes[False]
    parts = [it.pixels[:, :-1] if it.maybe_alpha > alpha_is_data else it.pixels for it in every]
    forms = [(part.shape[1], kind_of(it.dtype)) for it, part in zip(every, parts, strict=True)]
    ((usual, _),) = Counter(forms).most_common(1)
    if usual[0] == 1 and (3, usual[1]) in forms:
        usual = (3, usual[1])
    dtype = np.result_type(*{it.dtype for it in every}).name
    is_set, kinds = data.value_range != "auto", [usual[1]]
    if usual[1] != KINDS[0] and any(it.is_dicom for it in every):
        # Whether a file has a rescale, and so holds floats, says nothing of its scale.
        dtype, kinds = "float32", list(KINDS[1:])
    pixels = PixelFormat(
        photos=usual in ((1, KINDS[0]), (3, KINDS[0])) and not is_set and data.bands is None,
        dtype=dtype if dtype in ("uint8", "uint16", "int16") else "float32",
        kinds=KINDS if is_set else tuple(kinds),
        stored_channels=usual[0],
        bands=None if data.bands is None else tuple(data.bands),
        example=list(images)[forms.index(usual)],
    )
    for (name, image), part in zip(images.items(), parts, strict=True):
        try:
            check_fits(part.shape[1], image.dtype, pixels)
        except OtherFormat as error:
            raise UserError(f"{name} {error}") from None
    if pixels.bands and max(pixels.bands) >= pixels.stored_channels:
        raise UserError(
            f"data.bands: {pixels.example} has {pixels.stored_channels} channel(s), numbered from "
            f"0, and so no {max(pixels.bands)}."
        )
    return pixels, parts


def _with_ranges(pixels: PixelFormat, sample: np.ndarray, config: Config) -> PixelFormat:
    setting, colour, channels = config.data.value_range, config.views.colour, sample.shape[1]
    ranges: list[Range] = levels.value_ranges(sample)
    if colour is True and channels != 3:
        raise UserError(
            f"views.colour is true, and the images have {channels} channel(s). Set it to auto, or "
            "choose red, green and blue with data.bands."
        )
    colour = levels.could_be_colour(ranges) if colour == "auto" else colour
    if setting == "auto":
        ranges = [levels.joint(ranges)] * 3 if colour else ranges
        return replace(pixels, ranges=tuple(ranges), limits=_WIDE_LIMITS, colour=colour)
    ranges = setting if isinstance(setting, list) else [setting] * channels
    if len(ranges) != channels:
        raise UserError(
            f"data.value_range has {len(ranges)} pair(s), and the images have {channels} "
            "channel(s). Give one [low, high] for all, or one for each."
        )
    markers = [it for it in pixels.no_data if not any(low <= it <= high for low, high in ranges)]
    return replace(pixels, ranges=tuple(ranges), no_data=tuple(markers), colour=colour)


def describe(spec: BackboneSpec) -> str:
    """A line for the log."""

    def listed(values: tuple[float, ...] | list[str]) -> str:
        shown = [it if isinstance(it, str) else f"{it:.3g}" for it in values]
        return (
            shown[0] if len(set(shown)) == 1 else ", ".join(shown[:16] + ["..."] * any(shown[16:]))
        )

    pixels = spec.pixels
    form = "8-bit RGB"
    if not pixels.photos:
        form = f"{pixels.channels} channel(s) of {pixels.dtype}{' as RGB' * pixels.colour}"
        form += f"; range {listed([f'{low:g} to {high:g}' for low, high in pixels.ranges])}"
    if pixels.no_data:
        form += f"; no data at {listed([f'{it:g}' for it in pixels.no_data])}"
    return f"Pixels: {form}; mean {listed(spec.mean)}; deviation {listed(spec.std)}."
