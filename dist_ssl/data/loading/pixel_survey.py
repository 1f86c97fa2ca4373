"""Finds a new run's pixel format, from its settings and a fixed sample of its data."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dist_ssl.config.pixel_format import KINDS, PHOTOS, PixelFormat, Range, kind_of
from dist_ssl.config.schema import Config, Data
from dist_ssl.console import counted
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.decoding.bands import is_transparency
from dist_ssl.data.decoding.images import OtherFormat, Photo
from dist_ssl.data.decoding.stored import Levels, Stored
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.sampling import first_shard, look_at, spread_indices, spread_shards
from dist_ssl.data.views import levels
from dist_ssl.data.views.pixels import as_floats, check_fits, in_channels, on_common_scale
from dist_ssl.errors import UserError
from dist_ssl.models.initial import PixelStatistics
from dist_ssl.randomness import mix

_GLANCE, _IMAGES, _MOST_DECODED_BYTES = 16, 256, 2**31
_PIXELS_OF_AN_IMAGE, _VALUES_OF_AN_IMAGE = 2048, 2**15
# A header's black and white are borne out if the values cover this share of the way between them.
_LEAST_COVER, _MOST_SHARE_NOT_BORNE_OUT = 0.25, 0.1


class _Image(NamedTuple):
    name: str
    stored: Stored
    # (N, C) float32: some of its pixels, with NaN for no data.
    pixels: np.ndarray
    # Its vote on whether the run's images have a measured band where transparency could be.
    alpha_is_data: bool | None
    # Those of its scene or volume, if each is scaled by its own.
    shared: Levels | None

    def without_alpha(self) -> "_Image":
        if not self.stored.maybe_alpha:
            return self
        return self._replace(pixels=np.where(self.pixels[:, -1:] == 0, np.nan, self.pixels[:, :-1]))


def find_pixels(dataset: Dataset, order: Order, config: Config) -> PixelStatistics:
    data, wish = config.data, config.views.colour
    is_set = data.bands is not None or data.value_range != "auto" or bool(data.no_data)
    photos = replace(PHOTOS, colour=wish is not False).taking_any(data.as_photos)
    if data.as_photos and is_set:
        raise UserError(
            "data.as_photos takes no data.bands, data.value_range or data.no_data. Choose either."
        )
    if data.as_photos:
        return PixelStatistics(photos)
    if not is_set and (example := _example_of_photos(dataset, order, config)):
        return PixelStatistics(replace(photos, example=example))
    if not (images := _sample(dataset, config)):
        return PixelStatistics(photos)  # The loader says why nothing can be read.
    images = _without_transparency(images, data)
    pixels = _as_stored(images, data, is_set)
    if pixels.photos:
        return PixelStatistics(replace(photos, example=pixels.example))
    pixels, sample = _on_one_scale(images, pixels, config)
    pixels = _with_ranges(pixels, levels.without(sample, pixels.ceilings), config)
    mean, std = levels.moments(sample, pixels.ranges)
    return PixelStatistics(pixels, mean, std)


def _example_of_photos(dataset: Dataset, order: Order, config: Config) -> str | None:
    """Photos need no sample, so look only at some headers in the shard that is read first."""

    def is_photo(photo: Photo, _: int) -> bool:
        stored = photo.stored
        return stored.is_photo and bool(
            not stored.maybe_alpha or is_transparency(photo.values(), photo.format)
        )

    indices = spread_indices(dataset, first_shard(dataset, order), _GLANCE)
    seen = look_at(dataset, indices, config, is_photo)
    return seen[0].name if seen and all(image.result for image in seen) else None


def _sample(dataset: Dataset, config: Config) -> list[_Image]:
    def look(photo: Photo, index: int) -> _Image:
        stored, values = photo.stored, photo.values()
        height, width, channels = values.shape
        count = min(_PIXELS_OF_AN_IMAGE, _VALUES_OF_AN_IMAGE // channels, height * width)
        places = np.arange(count)
        if count < height * width:
            places = (mix(index, places) % np.uint64(height * width)).astype(np.int64)
        pixels = as_floats(values[places // width, places % width], stored.no_data)
        vote = is_transparency(values, photo.format) if stored.maybe_alpha else channels in (1, 3)
        is_shared = config.data.value_range == "per_file"
        shared = photo.shared_levels(config.data.no_data or ()) if is_shared else None
        return _Image("", stored, pixels, None if vote is None else not vote, shared)

    indices = spread_indices(dataset, spread_shards(dataset, _IMAGES), _IMAGES)
    found = look_at(dataset, indices, config, look, most_bytes=_MOST_DECODED_BYTES)
    return [image.result._replace(name=image.name) for image in found]


def _without_transparency(images: list[_Image], data: Data) -> list[_Image]:
    votes = Counter(image.alpha_is_data for image in images)
    # The numbers of the bands that might be transparency.
    doubtful = {image.stored.channels - 1 for image in images if image.stored.maybe_alpha}
    is_named = bool(doubtful) and max(doubtful) in (data.bands or ())
    is_data = is_named or votes[True] > votes[False]
    return images if is_data else [image.without_alpha() for image in images]


def _as_stored(images: list[_Image], data: Data, is_set: bool) -> PixelFormat:
    """What the images agree on."""
    forms = [(image.pixels.shape[1], kind_of(image.stored.dtype)) for image in images]
    (((channels, kind), _),) = Counter(forms).most_common(1)
    is_8_bit, has_range = kind == KINDS[0], data.value_range != "auto"
    span = None if is_8_bit or has_range else _common_span(images)
    mixes_grey = is_8_bit or has_range or span is not None
    if mixes_grey and channels == 1 and (3, kind) in forms:
        channels = 3
    dtype, kinds = np.result_type(*{image.stored.dtype for image in images}).name, [kind]
    if not is_8_bit and any(image.stored.is_scan for image in images):
        dtype, kinds = "float32", list(KINDS[1:])
    is_scaled = span and any(image.stored.span not in (None, span) for image in images)
    if is_scaled or data.value_range == "per_file" or dtype not in ("uint8", "uint16", "int16"):
        dtype = "float32"
    pixels = PixelFormat(
        photos=is_8_bit and channels in (1, 3) and not is_set,
        dtype=dtype,
        kinds=KINDS if has_range else tuple(kinds),
        stored_channels=channels,
        bands=None if data.bands is None else tuple(data.bands),
        example=images[forms.index((channels, kind))].name,
        span=span,
        per_file=data.value_range == "per_file",
        mixes_grey=mixes_grey,
    )
    for image in images:
        try:
            check_fits(image.pixels.shape[1], image.stored, pixels)
        except OtherFormat as error:
            raise UserError(f"{image.name} {error}") from None
    if pixels.bands and max(pixels.bands) >= channels:
        raise UserError(
            f"data.bands: {pixels.example} has {counted(channels, 'channel')}, numbered from 0, "
            f"and so no {max(pixels.bands)}."
        )
    return pixels


def _common_span(images: list[_Image]) -> Range | None:
    """The commonest black and white of the headers. None if the values make no use of them."""
    groups: dict[Range | None, list[_Image]] = defaultdict(list)
    for image in images:
        groups[image.stored.span].append(image)
    if not (spans := [span for span in groups if span]):
        return None
    usual = max(spans, key=lambda span: (len(groups[span]), span))
    # A file that names none is taken to be on the usual scale, and must look so.
    odd = [
        image
        for span, group in groups.items()
        if not _bear_out(group, span or usual, is_named=span is not None)
        for image in group
    ]
    if len(odd) <= _MOST_SHARE_NOT_BORNE_OUT * len(images):
        return usual
    # Such as 12-bit values in 16-bit files.
    is_unused = len(spans) == 1 and any(image.stored.span for image in odd)
    # Then `check_fits` has the plainer words.
    kinds = {kind_of(image.stored.dtype) for image in images if not image.stored.is_scan}
    if is_unused or len(kinds) > 1:
        return None
    other = next(image for image in images if image.stored.span != odd[0].stored.span)
    raise UserError(
        f"{odd[0].name} and {other.name} give different depths or windows, and the values of the "
        "first do not bear that out. If all are in the same units, set "
        "data.value_range=[LOW,HIGH]. To scale each file by itself, set data.value_range=per_file."
    )


def _bear_out(images: list[_Image], span: Range, *, is_named: bool) -> bool:
    values = np.concatenate([image.pixels.reshape(-1, 1) for image in images])
    ((low, high),) = levels.value_ranges(values)
    cover = (high - low) / (span[1] - span[0])
    return cover >= _LEAST_COVER and (is_named or cover <= 1)


def _on_one_scale(
    images: list[_Image], pixels: PixelFormat, config: Config
) -> tuple[PixelFormat, np.ndarray]:
    """The format with its markers and `colour`, and all pixels of the sample in its units."""
    named = config.data.no_data
    parts = [levels.without(in_channels(image.pixels, pixels), named or ()) for image in images]
    sample = np.concatenate(parts)
    is_rescaled = pixels.span and {image.stored.span for image in images} - {None, pixels.span}
    gaps, ceilings = ([], []) if pixels.per_file or is_rescaled else levels.find_markers(sample)
    gaps = gaps if named is None else named
    sample = levels.without(sample, gaps)
    colour = _is_colour(levels.without(sample, ceilings), config)
    pixels = replace(pixels, no_data=tuple(gaps), ceilings=tuple(ceilings), colour=colour)
    if pixels.per_file or is_rescaled:
        pairs = zip(parts, images, strict=True)
        sample = np.concatenate(
            [on_common_scale(part, image.stored, pixels, image.shared) for part, image in pairs]
        )
    return pixels, sample


def _is_colour(sample: np.ndarray, config: Config) -> bool:
    wish, channels = config.views.colour, sample.shape[1]
    if wish is True and channels != 3:
        raise UserError(
            f"views.colour is true, and the images have {counted(channels, 'channel')}. Set it to "
            "auto, or choose red, green and blue with data.bands."
        )
    if wish == "auto":
        return channels == 3 and levels.could_be_colour(levels.value_ranges(sample))
    return wish


def _with_ranges(pixels: PixelFormat, sample: np.ndarray, config: Config) -> PixelFormat:
    setting, channels = config.data.value_range, sample.shape[1]
    if isinstance(setting, str):
        found = [(0.0, 1.0)] * channels if pixels.per_file else levels.value_ranges(sample)
        found = [levels.joint(found)] * 3 if pixels.colour else found
        return replace(pixels, ranges=tuple(found), limits=levels.WIDE_LIMITS)
    ranges = setting if isinstance(setting, list) else [setting] * channels
    if len(ranges) != channels:
        raise UserError(
            f"data.value_range has {counted(len(ranges), 'pair')}, and the images have "
            f"{counted(channels, 'channel')}. Give one [low, high] for all, or one for each."
        )
    gaps = config.data.no_data or levels.outside(pixels.no_data, ranges)
    return replace(pixels, ranges=tuple(ranges), no_data=tuple(gaps), ceilings=())
