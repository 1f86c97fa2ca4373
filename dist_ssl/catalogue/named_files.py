"""Image files that are named one by one or by a pattern, on a disk or a server."""

import glob
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dist_ssl.catalogue import masks, tables
from dist_ssl.catalogue.dataset import shared_length
from dist_ssl.catalogue.folders import ImageFolder, list_files
from dist_ssl.catalogue.selection import Selection
from dist_ssl.config.fields import is_url
from dist_ssl.errors import UserError
from dist_ssl.storage.faults import Absent, FileFault
from dist_ssl.storage.locations import without_query
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.store import at_once


def listed(
    source: str, files: Sequence[str], selection: Selection, storage: Storage
) -> ImageFolder:
    """As a folder: the one that holds all the `files` that `source` names."""
    locations = sorted(map(without_query, files))
    start = shared_length(locations)
    root, paths = (
        locations[0][:start].removesuffix("/") or "/",
        [name[start:] for name in locations],
    )
    images = tables.of_files(root, paths, [], selection)
    is_one_file = not glob.has_magic(without_query(source)) and len(paths) == 1
    if is_one_file and selection.takes_file(selection.mask_field or ""):
        images = images.with_masks([str(selection.mask_field)])
    elif not images.masks and (folder := masks.folder_of_masks(f"{root}/", selection.mask_field)):
        prefix = os.path.join(os.path.relpath(folder, root), "")
        names = [prefix + name for name in list_files(folder, selection)[0]]
        images = images.with_masks(masks.pair_up(paths, names, "", prefix).masks)
    # The masks of the files that were not named are no strays.
    images = replace(images, stray_masks=()) if not is_url(root) else images
    if not is_url(root):
        return images.with_captions_beside(selection.text_field) if selection.captions else images
    images = _with_sizes(images, source[len(without_query(source)) :], storage)
    if len(lost := np.flatnonzero(images.files[:, 0] < 0)):
        raise UserError(f"{root}/{images.paths[lost[0]]} is not there.")
    return images


def size_and_mark(url: str, storage: Storage) -> tuple[int, int]:
    """As `size_and_date` for a server, whose mark of a file's version need not be a date."""
    try:
        size, version = storage.size_and_version(url)
    except Absent:
        return -1, 0
    except FileFault as fault:
        raise UserError(f"{url} {fault}.") from None
    if size is None:
        raise UserError(f"{url} is on a server that does not give its size. Download it.")
    # A listing and a request may add other fields after the size and the first mark.
    return size, zlib.crc32("-".join((version or "").split("-")[:2]).encode())


def _with_sizes(images: ImageFolder, query: str, storage: Storage) -> ImageFolder:
    def look(row: int) -> tuple[int, int]:
        path = images.paths[row]
        return size_and_mark(f"{images.root}/{path}{query}", storage) if path else (-1, 0)

    files = np.c_[at_once(look, range(len(images.files))), images.files[:, 2]]
    masks = images.masks and _with_sizes(images.masks, query, storage)
    return replace(images, files=files, masks=masks)
