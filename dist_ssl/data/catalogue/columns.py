"""The usual names of a table's columns, and the rows that any table of paths comes to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dist_ssl.data.catalogue import masks
from dist_ssl.data.catalogue.captions import Captions
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.selection import ALL, Selection, Unfit, some
from dist_ssl.errors import UserError

PATHS = ("path", "file_name", "filename", "image")
LABELS = ("label", "class")
_MORE_PATHS = ("file", "file_path", "filepath", "image_path", "file_names")
# Hugging Face's image folders name further columns of images so.
_OF_IMAGES = re.compile(r"_file_names?$")


class Row(NamedTuple):
    """One image. Its path is as the table has it."""

    table: str
    line: int
    path: str
    label: Label | None
    captions: Captions = ()
    mask: str = ""


class Listing(NamedTuple):
    rows: list[Row]
    # The names of the columns that were read.
    path_columns: list[str]
    label_column: str | None
    text_columns: list[str]


class NoPaths(UserError):
    """The file is a table of something else, or its column of paths has no name that we know."""

    has_labels = False

    @classmethod
    def of(cls, table: str, found: str, *, has_labels: bool) -> "NoPaths":
        error = cls(
            f"{table} has no column of paths: {found}. It needs a header that names one "
            f"{', '.join(PATHS[:-1])} or {PATHS[-1]}."
        )
        error.has_labels = has_labels
        return error


def plain(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def find(columns: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The place of the first of `wanted` that is there, whatever its case."""
    names = list(map(plain, columns))
    for name in wanted:
        if name in columns:
            return columns.index(name)
        if plain(name) in names:
            return names.index(plain(name))
    return None


def find_label(columns: Sequence[str], label_field: str | None) -> int | None:
    return find(columns, [label_field] if label_field else LABELS)


def find_mask(columns: Sequence[str], selection: Selection) -> int | None:
    """None too if `data.member` takes that column for images."""
    place = find(columns, [selection.mask_field] if selection.mask_field else masks.COLUMNS)
    if place is None or selection.members == ALL or names_of(columns[place]) & {*selection.members}:
        return None
    return place


def mask_path(cell: object, selection: Selection) -> str:
    """Empty unless it names an image: a column called `mask` may also hold flags or run lengths."""
    return cell if isinstance(cell, str) and selection.takes_file(cell) else ""


def names_of(column: str) -> set[str]:
    """By which `data.member` may call a column of paths."""
    return {column.lower(), plain(column), _OF_IMAGES.sub("", plain(column))}


def _is_of_images(column: str) -> bool:
    """Not a whole header that was split at the wrong character."""
    return bool(_OF_IMAGES.search(column)) and not re.search(r"[,;\t|]", column)


def find_paths(columns: Sequence[str], selection: Selection) -> list[int]:
    """The places of the columns of paths that count. Raises Unfit if that is open."""
    usual = find(columns, PATHS if selection.is_former else PATHS + _MORE_PATHS)
    found = [] if usual is None else [usual]
    if selection.is_former:
        return found
    others = [place for place, name in enumerate(columns) if _is_of_images(plain(name))]
    if len(others) > 1:
        others = [place for place in others if place != find_mask(columns, selection)]
    named = [place for place in found + others if names_of(columns[place]) & {*selection.members}]
    if not (named or found) and len(others) > 1 and selection.members != ALL:
        names = [columns[place] for place in others]
        raise Unfit(
            f"has several columns of paths: {some(names)}. Say which to use, as with "
            f"data.member={names[0]}, or take each as an image with data.member=all."
        )
    return named or found or others
