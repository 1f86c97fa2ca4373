"""The images that tables of paths list: one that is named, or the metadata files of a folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from unicodedata import normalize

import numpy as np

from dist_ssl.console import say
from dist_ssl.data.catalogue import captions, columns, csv_files, masks, records
from dist_ssl.data.catalogue.columns import Listing, NoPaths, Row
from dist_ssl.data.catalogue.folders import ImageFolder, as_text, class_folder
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.selection import Selection, naming_unfit, some
from dist_ssl.data.catalogue.walking import list_files
from dist_ssl.errors import UserError
from dist_ssl.storage.faults import as_user_error

_CSV = (".csv", ".tsv")
EXTENSIONS = (*_CSV, *records.JSON_LINES)
# As Hugging Face's image folders have them, at the top or in any sub-folder.
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read(table: str, selection: Selection, label_field: str | None) -> ImageFolder:
    """Samples are in the order of their paths, so sorting the rows changes nothing."""
    listings = {table: _listing(table, selection, label_field)}
    return _images(os.path.dirname(table), listings, selection)


def read_folder(root: str, selection: Selection, label_field: str | None) -> ImageFolder:
    """A metadata file decides which of the images in and below its folder count."""
    paths, others = list_files(root, selection)
    if selection.is_former:
        names = [name for name in others if name == METADATA[0] and not selection.plain_folders]
    else:
        names = [name for name in others if name.rpartition("/")[2] in METADATA]
    listings = {}
    for table in (os.path.join(root, name) for name in names):
        try:
            listings[table] = _listing(table, selection, label_field)
        except NoPaths as error:
            if error.has_labels and not selection.is_former:
                raise
            say(f"Passing over a table. {error}")
    if not listings:
        images = of_files(root, paths, others, selection)
        return images.with_captions_beside(selection.text_field) if selection.captions else images
    covered = tuple(_prefix(table, root) for table in listings)
    free = [path for path in paths if not path.startswith(covered)]
    images = _images(root, listings, selection, free, folders_are_classes=not label_field)
    listed = {images.paths[row] for row in range(len(images))}
    if images.masks:
        listed |= {images.masks.paths[row] for row in range(len(images))}
    if unlisted := [path for path in paths if as_text(path) not in listed]:
        say(
            f"Left out {len(unlisted):,} images that {some(list(listings))} does not list: "
            f"{some(unlisted)}."
        )
    return images


def of_files(root: str, paths: list[str], others: list[str], selection: Selection) -> ImageFolder:
    """A folder with no table. Where it has masks, they are not images."""
    if selection.is_former:
        return ImageFolder.of(root, paths).beside(others)
    with naming_unfit(root):
        pairs = masks.pair_in_folder(paths, selection.mask_field)
    if pairs:
        classes = [class_folder(masks.without_images_folder(path)) for path in pairs.images]
        unused = set(paths).difference(*pairs)
        images = ImageFolder.of(root, pairs.images, classes).beside([*others, *sorted(unused)])
        return images.with_masks(pairs.masks, pairs.strays)
    images = ImageFolder.of(root, paths).beside(others)
    folder = masks.folder_of_masks(root, selection.mask_field)
    return with_masks_in(images, folder, selection) if folder else images


def with_masks_in(images: ImageFolder, folder: str, selection: Selection) -> ImageFolder:
    paths = [images.paths[row] for row in range(len(images))]
    prefix = os.path.join(os.path.relpath(folder, images.root), "")
    names = [prefix + name for name in list_files(folder, selection)[0]]
    return images.with_masks(*masks.pair_up(paths, names, "", prefix)[1:])


def _listing(table: str, selection: Selection, label_field: str | None) -> Listing:
    reader = csv_files if table.lower().endswith(_CSV) else records
    with as_user_error(table), naming_unfit(table):
        listing: Listing = reader.read(table, selection, label_field)
    if not listing.rows:
        raise UserError(f"{table} lists no images.")
    for row in listing.rows:
        if not row.path or "\0" in row.path:
            raise UserError(
                f"{table}, line {row.line}: no path in the column {some(listing.path_columns)}. "
                "Mend or remove that row."
            )
    return listing


def _images(
    root: str,
    listings: dict[str, Listing],
    selection: Selection,
    unlabelled: Sequence[str] = (),
    *,
    folders_are_classes: bool = False,
) -> ImageFolder:
    """`unlabelled` are further images, for which no table speaks."""
    rows = [Row("", -number, path, None) for number, path in enumerate(unlabelled)]
    for table, listing in listings.items():
        folder = os.path.dirname(table)
        for row in listing.rows:
            path, mask = _relative(row.path, folder, root), row.mask
            mask = mask and _relative(mask, folder, root)
            rows.append(Row(table, row.line, path, row.label, row.captions, mask))
    named_masks = {row.mask for row in rows if row.mask}
    rows = _one_for_each_file(rows)
    strays = sorted(named_masks.difference(row.mask for row in rows))
    label_column = next(filter(None, (listing.label_column for listing in listings.values())), None)
    labels: list[Label | None] = [row.label for row in rows]
    if folders_are_classes and not label_column:
        labels = [class_folder(row.path) for row in rows]
    elif any(isinstance(label, str) for label in labels):
        labels = [None if label is None else str(label) for label in labels]
    images = ImageFolder.of(root, [row.path for row in rows], labels)
    images = images.with_masks([row.mask for row in rows], strays)
    lost = (rows[number] for number in np.flatnonzero(images.files[:, 0] < 0))
    if missing := sorted(row[:3] for row in lost if row.table):
        table = missing[0][0]
        named = some([f"{path} (line {line})" for where, line, path in missing if where == table])
        raise UserError(
            f"{table} lists files that are not there: {named}. Paths in its column "
            f"{some(listings[table].path_columns)} start from {os.path.dirname(table)}. Mend or "
            "remove those rows."
        )
    if text_columns := sorted(
        {name for listing in listings.values() for name in listing.text_columns}
    ):
        origin = f"the column {some(text_columns)}"
        images = images.with_captions([row.captions for row in rows], origin)
    elif selection.captions:
        images = images.with_captions_beside(selection.text_field)
    lines: dict[tuple[str, int], int] = {}
    of_rows = [lines.setdefault((row.table, row.line), len(lines)) for row in rows]
    read_columns = (name for listing in listings.values() for name in listing.path_columns)
    return replace(
        images,
        rows=np.array(of_rows) if len(lines) < len(rows) else None,
        members=frozenset().union(*map(columns.names_of, read_columns)),
        label_column=label_column,
    )


def _prefix(table: str, root: str) -> str:
    """What the paths of the images beside `table` begin with."""
    return table.removeprefix(os.path.join(root, "")).removesuffix(os.path.basename(table))


def _relative(path: str, folder: str, root: str) -> str:
    """From `root`: one spelling for each file, and the same one when the data has moved."""
    if "\\" in path or not path.isascii():
        # Windows has its own separator, and macOS its own way to store accents.
        slashed = path.replace("\\", "/")
        forms = (path, slashed, normalize("NFC", slashed), normalize("NFD", slashed))
        names = [os.fsdecode(form.encode()) for form in forms]
        path = next(
            (name for name in names if os.path.exists(os.path.join(folder, name))), names[1]
        )
    path = os.path.normpath(path if folder == root else os.path.join(folder, path))
    return path.removeprefix(os.path.join(root, ""))


def _one_for_each_file(rows: list[Row]) -> list[Row]:
    by_path = groupby(sorted(rows, key=lambda row: row.path), lambda row: row.path)
    return [_merged(list(same)) for _, same in by_path]


def _merged(rows: list[Row]) -> Row:
    """Rows that name one file give it one label, and all their captions. Two masks give none."""
    if len(rows) == 1:
        return rows[0]
    first, *others = [row for row in rows if row.label is not None] or rows[-1:]
    for row in others:
        if str(row.label) != str(first.label):
            of_other = "" if first.table == row.table else f" of {row.table}"
            raise UserError(
                f"{first.table} gives {row.path} two labels: {first.label} (line {first.line}) "
                f"and {row.label} (line {row.line}{of_other}). Keep one of those rows."
            )
    named = {row.mask for row in rows if row.mask}
    texts = captions.joined(row.captions for row in rows)
    return first._replace(captions=texts, mask=named.pop() if len(named) == 1 else "")
