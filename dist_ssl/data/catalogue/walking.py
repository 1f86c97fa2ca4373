"""Walks a folder on a disk, and tells its images from its other files."""

import os
import re
from collections.abc import Iterator
from itertools import islice

from dist_ssl.data.catalogue.members import accompanying_arrays
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.decoding import dicom
from dist_ssl.data.decoding.images import is_image_name
from dist_ssl.errors import UserError
from dist_ssl.storage import local
from dist_ssl.storage.faults import Absent, FileFault, classify

_NO_ENDING = "(no ending)"
_NOT_PHOTOS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def list_files(root: str, selection: Selection) -> tuple[list[str], list[str]]:
    """The paths of the images, and those of all other files. Both are sorted."""
    images: list[str] = []
    others: list[str] = []
    for path in sorted(_walk(root)):
        is_image = selection.takes_file(path) or (selection.cuts_files and _is_dicom(root, path))
        (images if is_image else others).append(path)
    arrays = accompanying_arrays(images)
    return [path for path in images if path not in arrays], sorted([*others, *arrays])


def _is_dicom(root: str, path: str) -> bool:
    """Scanners name their files with no ending, or with numbers and dots."""
    if file_ending(path) != _NO_ENDING or path.upper().endswith("DICOMDIR"):
        return False
    try:
        with local.open_file(os.path.join(root, path)) as file:
            return dicom.is_dicom(file.read(dicom.START_BYTES))
    except FileFault:
        return False


def holds_photos(root: str, more_than: int) -> bool:
    return any(islice((path for path in _walk(root) if is_image_name(path)), more_than, None))


def _walk(root: str) -> Iterator[str]:
    return _file_paths(root, "", (os.path.realpath(root),))


def file_ending(path: str) -> str:
    found = re.search(r"(?<=[^/])\.[a-z]\w{0,7}(\.gz)?$", path.lower())
    return found[0] if found else _NO_ENDING


def _file_paths(root: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    try:
        entries = os.scandir(os.path.join(root, prefix))
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from None
    with entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NOT_PHOTOS:
                continue
            if _is_folder(entry):
                if (real := os.path.realpath(entry.path)) not in ancestors:
                    yield from _file_paths(root, f"{prefix}{entry.name}/", (*ancestors, real))
            elif entry.is_symlink() or entry.is_file():
                yield prefix + entry.name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        # A link that loops is at most one bad file.
        if isinstance(classify(error), Absent):
            return False
        raise UserError(f"Cannot list {entry.path}: {error.strerror}.") from None
