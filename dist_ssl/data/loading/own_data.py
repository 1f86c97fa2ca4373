"""A user's own data set, from Python: anything with `__len__` and `__getitem__`."""

import hashlib
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dist_ssl.console import say
from dist_ssl.data.catalogue.captions import of_value
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.decoding.given import open_given
from dist_ssl.data.decoding.images import BadImage, no_memory_for
from dist_ssl.data.decoding.masks import Mask, read_mask
from dist_ssl.data.views.user_code import call_seeded, kept_generators
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.randomness import mix

LOCATION = "dataset="
_PROBES = 32


class OwnSample(NamedTuple):
    number: int

    @property
    def name(self) -> str:
        return f"dataset[{self.number}]"


class OwnData(Dataset):
    """The user's `items` as one shard. Making one reads a few of them.

    With `captions`, an item's second part is its caption, or a list of them. With `masks`, its
    masks are part of what the data is.
    """

    def __init__(self, items: Any, *, captions: bool = False, masks: bool = False) -> None:
        if isinstance(items, str | bytes | Mapping) or not (
            hasattr(items, "__len__") and hasattr(items, "__getitem__")
        ):
            raise UserError(
                f"dataset is a {type(items).__name__}. It must have __len__, and a __getitem__ "
                "that takes a number and gives an image or (image, label). A path belongs in "
                "data.train."
            )
        with kept_generators():
            count = call_seeded("len(dataset)", len, items, 0)
            if not count:
                raise UserError("dataset is empty.")
            digest = _digest(items, count, partial(_probe, captions=captions, masks=masks))
        selection = Selection(captions=captions)
        super().__init__([Shard(LOCATION, "dataset", count, digest=digest, selection=selection)])
        self.items = items

    def samples(self, indices: np.ndarray) -> list[Any]:
        return list(map(OwnSample, indices.tolist()))

    def has_masks(self) -> bool:
        with kept_generators():
            return any(_is_mask(get_item(self.items, at, 0)[1]) for at in _probed(len(self)))


def get_item(items: Any, sample: OwnSample, seed: int) -> tuple[Any, Any]:
    """The image, and the label or None. Seeds the process's random generators."""
    item = call_seeded(sample.name, items.__getitem__, sample.number, seed)
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) not in (1, 2):
        raise UserError(
            f"{sample.name} gives {len(item)} things. It must give an image or (image, label)."
        )
    return item[0], item[1] if len(item) == 2 else None


def own_mask(label: Any) -> Mask | None:
    """An item's second part is a mask if it is a Pillow image, or an array or tensor of rows."""
    if not _is_mask(label):
        return None
    return read_mask(label if isinstance(label, Image.Image) else np.asarray(label).squeeze())


def _is_mask(label: Any) -> bool:
    return (
        isinstance(label, Image.Image) or sum(side > 1 for side in getattr(label, "shape", ())) > 1
    )


def plain_label(label: Any, sample: OwnSample) -> int | str | None:
    if label is None or isinstance(label, str):
        return label
    if _is_mask(label):
        return None
    with suppress(TypeError):
        return operator.index(label)
    raise UserError(
        f"The label of {sample.name} is a {type(label).__name__}. It must be one whole number, "
        "a name, a mask or None."
    )


def _probed(count: int) -> list[OwnSample]:
    numbers = np.unique(np.arange(_PROBES) * (count - 1) // (_PROBES - 1))
    return list(map(OwnSample, numbers.tolist()))


def _digest(items: Any, count: int, probe: Callable[[Any, OwnSample], list[Any]]) -> str:
    first, again = ([probe(items, sample) for sample in _probed(count)] for _ in range(2))
    if first == again:
        return digest_of([count, first])
    # Such content would make every resume look like other data.
    say(
        "dataset gives other images each time that it is read, so the run cannot be repeated "
        "exactly, and a resume checks only its length. Draw from the global generators of "
        "random, numpy or torch: they are seeded for each sample."
    )
    return digest_of([count])


def _probe(items: Any, sample: OwnSample, *, captions: bool, masks: bool) -> list[Any]:
    try:
        image, label = get_item(items, sample, int(mix(sample.number)[0]))
        photo = open_given(image, sample.name, former=True)  # Stored runs hold this digest.
        pixels = photo.array() if photo.stored.is_photo else photo.values()
    except BadImage:
        return []
    except MemoryError:
        raise no_memory_for(sample.name) from None
    content = hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
    found: list[Any] = [pixels.shape, content]
    if _is_mask(label):
        return [*found, hashlib.sha256(np.asarray(label).tobytes()).hexdigest()] if masks else found
    # Labels of other kinds matter only to a method that asks for them.
    with suppress(UserError):
        found.append(of_value(label) if captions else plain_label(label, sample))
    return found
