"""Tells from names which files are masks, and whose."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dist_ssl.data.catalogue.selection import Unfit, some

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "annotation", "labelstr")
COLUMNS = ("mask", "mask_path", "mask_file_name", "segmentation", "seg", "annotation")
# Of a tar's member without its ending, or of a Parquet file's column of images.
_MEMBERS = (*COLUMNS, "label")
# `7_mask.png` is the mask of `7.jpg`, if there is no `7.png`.
_SUFFIX = re.compile(r"[._-](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_IN_IMAGES = re.compile(f"(^|/)({'|'.join(IMAGE_FOLDERS)})/", re.IGNORECASE)
_ENDING = re.compile(r"(\.ome)?\.[^./]+(\.gz)?$", re.IGNORECASE)


class Pairs(NamedTuple):
    """Paths. An image with no mask has an empty one."""

    images: list[str]
    masks: list[str]
    # The masks that are no image's, or one of several that an image could have.
    strays: list[str]


def is_mask_member(member: str, mask_field: str | None) -> bool:
    """`member` is what follows a tar sample's key, such as `mask.png`, or a Parquet column."""
    names = (mask_field.lower().lstrip("."),) if mask_field else _MEMBERS
    return member.lower() in names or member.lower().rpartition(".")[0] in names


def without_images_folder(path: str) -> str:
    """`images/` itself is no class."""
    return _IN_IMAGES.sub(r"\1", path, count=1)


def pair_in_folder(paths: Sequence[str], mask_field: str | None) -> Pairs | None:
    """For the images of a folder that holds `images/` and `masks/`, at any depth. Else None."""
    folders = {path.rpartition("/")[0] for path in paths}
    places = _places(folders, mask_field)
    if not places:
        return None
    by_top = _by_top([*places, *places.values()], paths)
    mask_of: dict[str, str] = {}
    strays = []
    for of_images, of_masks in places.items():
        found = pair_up(by_top[of_images], by_top[of_masks], of_images, of_masks)
        mask_of |= zip(found.images, found.masks, strict=True)
        strays += found.strays
    # `test/images` often has no masks beside it, where `train/images` has.
    masks = {path for folder in places.values() for path in by_top[folder]}
    images = [path for path in paths if path not in masks and _IN_IMAGES.search(path)]
    return Pairs(images, [mask_of.get(path, "") for path in images], strays)


def folder_of_masks(root: str, mask_field: str | None) -> str | None:
    """`masks/train` for `images/train`, where the splits lie below the two folders."""
    parent, split = os.path.split(root)
    top, name = os.path.split(parent)
    if name.lower() not in IMAGE_FOLDERS:
        return None
    names = [mask_field] if mask_field else MASK_FOLDERS
    found = (os.path.join(top, name, split) for name in names)
    return next(filter(os.path.isdir, found), None)


def pair_up(images: Sequence[str], masks: Sequence[str], of_images: str, of_masks: str) -> Pairs:
    """By their names below the folders `of_images` and `of_masks`, but for the endings."""
    by_name = defaultdict(list)
    for mask in masks:
        name = _ENDING.sub("", mask.removeprefix(of_masks))
        by_name[name].append(mask)
    for name in list(by_name):
        if (short := _SUFFIX.sub("", name)) not in by_name:
            by_name[short] = by_name[name]
    paired = []
    for image in images:
        name = image.removeprefix(of_images)
        found = by_name.get(name) or by_name.get(_ENDING.sub("", name), [])
        # One volume serves all the files of a DICOM series.
        of_series = by_name.get(name.rpartition("/")[0], [])
        found = found or [mask for mask in of_series if mask.lower().endswith((".nii", ".nii.gz"))]
        paired.append(found[0] if len(found) == 1 else "")
    return Pairs(list(images), paired, sorted(set(masks) - set(paired)))


def sub_folders(folders: set[str]) -> dict[str, list[str]]:
    """By the folder that holds them, from the top down."""
    children = defaultdict(set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    return {parent: sorted(children[parent]) for parent in sorted(children)}


def _places(folders: set[str], mask_field: str | None) -> dict[str, str]:
    """Each folder of images that has one of masks beside it, and that one. Both end in a slash."""
    places = {}
    for parent, names in sub_folders(folders).items():
        wanted = (mask_field.lower(),) if mask_field else MASK_FOLDERS
        images = [name for name in names if name.lower() in IMAGE_FOLDERS]
        masks = [name for name in names if name.lower() in wanted]
        if images and masks and len(images + masks) > 2:
            raise Unfit(
                f"holds the folders {some(images + masks)}. Keep one of images, and say which has "
                f"the masks, as with data.mask_field={masks[0]}."
            )
        if images and masks:
            places[os.path.join(parent, images[0], "")] = os.path.join(parent, masks[0], "")
    return places


def _by_top(tops: Sequence[str], paths: Sequence[str]) -> dict[str, list[str]]:
    """The paths below each of these folders, in one pass however many folders there are."""
    found: dict[str, list[str]] = {top: [] for top in tops}
    for path in paths:
        parents = (path[: slash.end()] for slash in re.finditer("/", path))
        if top := next((parent for parent in parents if parent in found), None):
            found[top].append(path)
    return found
