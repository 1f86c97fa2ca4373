"""A CSV or TSV file of paths, with labels or without, as people and spreadsheets save it."""

import csv
import io
import json
import os
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from unicodedata import normalize

from dist_ssl.catalogue import columns
from dist_ssl.catalogue.columns import Label
from dist_ssl.catalogue.folders import ImageFolder, image_paths
from dist_ssl.catalogue.selection import Selection, some
from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.storage import local
from dist_ssl.storage.faults import FileFault

EXTENSIONS = (".csv", ".tsv")
METADATA = "metadata.csv"
_DELIMITERS = ",;\t|"
_LINES_TO_THE_HEADER = 100


class _NoPaths(UserError):
    """The file is a table of something else."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    path: int


class _Row(NamedTuple):
    line: int
    path: str
    label: str


def read(table: str, label_field: str | None) -> ImageFolder:
    """Samples are in the order of their paths, so sorting the rows changes nothing."""
    return _read(table, label_field, folders_are_classes=False)


def read_folder(root: str, selection: Selection, label_field: str | None) -> ImageFolder:
    """The images that the folder's metadata.csv lists, or with no such list, all of them."""
    table = os.path.join(root, METADATA)
    if selection.plain_folders or not os.path.isfile(table):
        return ImageFolder.walk(root, selection)
    try:
        images = _read(table, label_field, folders_are_classes=not label_field)
    except _NoPaths as error:
        say(f"Reading {root} as a plain folder. {error}")
        return ImageFolder.walk(root, selection)
    listed = {images.paths[row] for row in range(len(images))}
    if others := [path for path in image_paths(root, selection) if path not in listed]:
        say(f"Left out {len(others):,} images that {table} does not list: {some(others)}.")
    return images


def _read(table: str, label_field: str | None, *, folders_are_classes: bool) -> ImageFolder:
    root, text = os.path.dirname(table), io.StringIO(_text(table), newline=None)
    header = _find_header(table, text)
    column = columns.find_label(header.names, label_field)
    if label_field and column is None:
        say(f"{table} has no column {label_field}, only {some(header.names)}: it gives no labels.")
    for place in (header.path, column):
        if place is not None and header.names.count(header.names[place]) > 1:
            raise UserError(
                f"{table}, line {header.line}: two columns are named {header.names[place]}. "
                "Rename one."
            )
    rows = sorted(_rows(table, text, header, column), key=lambda row: row.path)
    if not rows:
        raise UserError(f"{table} lists no images below its header, line {header.line}.")
    rows, labels = _one_for_each_file(table, rows)
    paths = [row.path for row in rows]
    images = ImageFolder.of(root, paths, None if column is None and folders_are_classes else labels)
    if missing := sorted(rows[it] for it in (images.files[:, 0] < 0).nonzero()[0]):
        named = some([f"{row.path} (line {row.line})" for row in missing])
        raise UserError(
            f"{table} lists files that are not there: {named}. Paths in its column "
            f"{header.names[header.path]} start from {root}. Mend or remove those rows."
        )
    return images


def _text(table: str) -> str:
    try:
        with local.open_file(table) as file:
            content = file.read()
        return content.decode(json.detect_encoding(content))
    except FileFault as fault:
        raise UserError(f"{table} {fault}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{table}, line {line}: this is not UTF-8 text. Save the table as CSV in UTF-8."
        ) from None


def _find_header(table: str, text: io.StringIO) -> _Header:
    """The first line that names a column of paths. It also shows what separates the cells."""
    for number, line in enumerate(islice(text, _LINES_TO_THE_HEADER), 1):
        for delimiter in _DELIMITERS:
            cells = csv.reader(
                [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
            )
            names = [cell.strip() for cell in next(cells)]
            if (path := columns.find(names, columns.PATHS)) is not None:
                return _Header(number, delimiter, names, path)
    text.seek(0)
    first = next(
        (f"line {n} is {it.strip()[:100]}" for n, it in enumerate(text, 1) if it.strip()), ""
    )
    raise _NoPaths(
        f"{table} has no column of paths: {first or 'it is empty'}. It needs a header that names "
        f"one {', '.join(columns.PATHS[:-1])} or {columns.PATHS[-1]}."
    )


def _rows(table: str, text: io.StringIO, header: _Header, column: int | None) -> Iterator[_Row]:
    root, width = os.path.dirname(table), len(header.names)
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    next_line = header.line + 1
    try:
        for cells in reader:
            line, next_line = next_line, header.line + reader.line_num + 1
            cells = [cell.strip() for cell in cells] + [""] * (width - len(cells))
            if not any(cells) or cells == header.names:
                continue
            if any(cells[width:]):
                raise UserError(
                    f"{table}, line {line}: {len(cells)} cells, where the header has {width}. Put "
                    f"quotes around a cell that holds {header.delimiter!r}."
                )
            if not (path := cells[header.path]) or "\0" in path:
                raise UserError(
                    f"{table}, line {line}: no path in the column {header.names[header.path]}. "
                    "Mend or remove that row."
                )
            yield _Row(line, _relative(path, root), "" if column is None else cells[column])
    except csv.Error as error:
        raise UserError(
            f"{table}, line {next_line}: a quote is not closed, or text follows it ({error})."
        ) from None


def _relative(path: str, root: str) -> str:
    """One spelling for each file, and the same one when the folder has moved."""
    if "\\" in path or not path.isascii():
        # Windows has its own separator, and macOS its own way to store accents.
        slashed = path.replace("\\", "/")
        forms = (path, slashed, normalize("NFC", slashed), normalize("NFD", slashed))
        names = [os.fsdecode(form.encode()) for form in forms]
        path = next((it for it in names if os.path.exists(os.path.join(root, it))), names[1])
    return os.path.normpath(path).removeprefix(os.path.join(root, ""))


def _one_for_each_file(table: str, rows: list[_Row]) -> tuple[list[_Row], list[Label | None]]:
    """`rows` are sorted by path."""
    if unclear := columns.unclear_among_numbers(row.label for row in rows):
        row = min(it for it in rows if it.label in unclear)
        raise UserError(
            f"{table}, line {row.line}: the label {row.label} is unclear among class numbers. "
            "Write it in digits alone, or leave the cell empty."
        )
    meanings = columns.meanings(row.label for row in rows)
    kept: list[_Row] = []
    for row in rows:
        if not kept or kept[-1].path != row.path:
            kept.append(row)
        elif meanings[kept[-1].label] is None:
            kept[-1] = row
        elif meanings[row.label] not in (None, meanings[kept[-1].label]):
            raise UserError(
                f"{table} gives {row.path} two labels: {kept[-1].label} (line {kept[-1].line}) "
                f"and {row.label} (line {row.line}). Keep one of those rows."
            )
    return kept, [meanings[row.label] for row in kept]
