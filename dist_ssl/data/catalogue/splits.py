"""Tells from names that one source holds more than its user means: several splits, or masks."""

import os
import re
from collections.abc import Collection, Sequence

from dist_ssl.data.catalogue.dataset import shared_length
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.masks import IMAGE_FOLDERS, MASK_FOLDERS, sub_folders
from dist_ssl.data.catalogue.selection import some
from dist_ssl.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class Mixed(UserError):
    """One source holds things that must not be taken as one set."""


def split_of(name: str) -> str | None:
    """As the Hugging Face hub tells it: by a whole word of the name, as in `val2017`."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def splits_among(names: Collection[str]) -> list[str]:
    """Those of some sibling folders or classes that are splits, if there are several splits.

    Among many classes, `bullet_train` and `test_tube` are none.
    """
    found = [name for name in names if split_of(name)]
    if 2 * len(found) < len(names):
        found = [name for name in found if name.lower() in _SPLITS]
    return sorted(found) if len(set(map(split_of, found))) > 1 else []


def check_shards(source: str, locations: Sequence[str]) -> None:
    start = shared_length(locations)
    examples = {split_of(location[start:]): location for location in reversed(locations)}
    examples.pop(None, None)
    if len(examples) > 1:
        first = examples.get("train") or min(examples.values())
        pattern = first[:start] + re.sub(r"\d[^/]*(?=\.[a-z])", "*", first[start:], count=1)
        raise Mixed(
            f"{source} holds several splits: "
            f"{some(sorted(location[start:] for location in examples.values()))} and their like. "
            f"Name one, as in '{pattern}'. To use several together, list each."
        )


def check_folder(images: ImageFolder) -> None:
    for parent, names in sub_folders(images.folders).items():
        place = os.path.join(images.root, parent).rstrip("/")
        if splits := splits_among(names):
            first = next((name for name in splits if split_of(name) == "train"), splits[0])
            raise Mixed(
                f"{place} holds the splits {some(splits)}, not classes. Name one, as in "
                f"{place}/{first}. To use several together, list each."
            )
        photos = [name for name in names if name.lower() in IMAGE_FOLDERS]
        masks = [name for name in names if name.lower() in MASK_FOLDERS]
        if photos and masks:
            raise Mixed(
                f"{place} holds {masks[0]} beside its images, which would be taken as images too. "
                f"Name {place}/{photos[0]}, or set data.mask_field={masks[0]}."
            )
