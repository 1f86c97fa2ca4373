"""Image files that are named one by one or by a pattern, on a disk or a server."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue import masks, tables
from dist_ssl.data.catalogue.dataset import shared_length
from dist_ssl.data.catalogue.file_samples import LOST
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.errors import UserError
from dist_ssl.storage.faults import Absent, as_user_error
from dist_ssl.storage.locations import query_of, without_query
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.store import at_once


def listed(
    source: str, files: Sequence[str], selection: Selection, storage: Storage
) -> ImageFolder:
    """As a folder: the one that holds all the `files` that `source` names."""
    locations = sorted(map(without_query, files))
    start = shared_length(locations)
    root, paths = os.path.dirname(locations[0][:start]), [name[start:] for name in locations]
    images = tables.of_files(root, paths, [], selection)
    if not is_url(root):
        if not images.masks and (folder := masks.folder_of_masks(f"{root}/", selection.mask_field)):
            images = tables.with_masks_in(images, folder, selection)
        # The masks of the files that were not named are no strays.
        images = replace(images, stray_masks=())
        return images.with_captions_beside(selection.text_field) if selection.captions else images
    # Each file is asked about, as the loader will: a listing may give other marks of its version.
    images = _with_sizes(images, query_of(source), Storage(storage.settings))
    if len(lost := np.flatnonzero(images.files[:, 0] < 0)):
        raise UserError(f"{root}/{images.paths[lost[0]]} is not there.")
    return images


def size_and_mark(url: str, storage: Storage) -> tuple[int, int]:
    """As `size_and_date` for a server, whose mark of a file's version need not be a date."""
    with as_user_error(url):
        try:
            size, version = storage.size_and_version(url)
        except Absent:
            return LOST
    if size is None:
        raise UserError(f"{url} is on a server that does not give its size. Download it.")
    return size, zlib.crc32((version or "").encode())


def _with_sizes(images: ImageFolder, query: str, storage: Storage) -> ImageFolder:
    def look(row: int) -> tuple[int, int]:
        path = images.paths[row]
        return size_and_mark(f"{images.root}/{path}{query}", storage) if path else (-1, 0)

    files = np.c_[at_once(look, range(len(images.files))), images.files[:, 2]]
    masks = images.masks and _with_sizes(images.masks, query, storage)
    return replace(images, files=files, masks=masks)
