"""A CSV or TSV file of paths, with labels or without, as people and spreadsheets save it."""

import csv
import io
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count, islice
from typing import NamedTuple

from dist_ssl.console import say
from dist_ssl.data.catalogue import captions, columns, labels
from dist_ssl.data.catalogue.columns import Listing, NoPaths, Row
from dist_ssl.data.catalogue.selection import Selection, some
from dist_ssl.data.decoding.images import is_image_name
from dist_ssl.errors import UserError
from dist_ssl.storage import local

_DELIMITERS = ",;\t|"
_LINES_TO_THE_HEADER = 100
# In characters. A cell may hold a mask or an embedding, and a header holds neither.
_LONGEST_LINE, _LONGEST_HEADER = 2**24, 2**17


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    paths: list[int]


def read(table: str, selection: Selection, label_field: str | None) -> Listing:
    with closing(lines_of(table)) as lines, _long_cells():
        header = _find_header(table, lines, selection, label_field)
        column = columns.find_label(header.names, label_field)
        if label_field and column is None:
            say(f"{table} has no column {label_field}, only {some(header.names)}.")
        texts = captions.fields_among(header.names, selection.text_field)
        text_places = list(map(header.names.index, texts)) if selection.captions else []
        for place in (*header.paths, column, *text_places):
            if place is not None and header.names.count(header.names[place]) > 1:
                raise UserError(
                    f"{table}, line {header.line}: two columns are named {header.names[place]}. "
                    "Rename one."
                )
        rows = list(_rows(table, lines, header, column, text_places, selection))
    cells = [str(row.label) for row in rows]
    if unclear := labels.unclear_among_numbers(cells):
        first = next(row for row in rows if row.label in unclear)
        raise UserError(
            f"{table}, line {first.line}: the label {first.label} is unclear among class numbers. "
            "Write it in digits alone, or leave the cell empty."
        )
    meanings = labels.of_cells(
        cells,
        decimal_comma=header.delimiter != ",",
        former=selection.is_former,
    )
    return Listing(
        [Row(*row[:3], meanings[str(row.label)], row.captions, row.mask) for row in rows],
        [header.names[place] for place in header.paths],
        None if column is None else header.names[column],
        [header.names[place] for place in text_places],
    )


def lines_of(table: str) -> Generator[str, None, None]:
    """One at a time, so that a large file of another kind is refused at its start."""
    with local.open_file(table) as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
        for number in count(1):
            try:
                line = text.readline(_LONGEST_LINE)
                line.encode()  # Fails on the bytes that were not decoded.
            except UnicodeError:
                raise UserError(
                    f"{table}, line {number}: this is not UTF-8 text. Save the table in UTF-8."
                ) from None
            if len(line) == _LONGEST_LINE:
                raise UserError(f"{table}, line {number}: over 16 MB long, so this is no table.")
            if not line:
                return
            yield line


@contextmanager
def _long_cells() -> Iterator[None]:
    """The limit is the whole process's."""
    before = csv.field_size_limit(_LONGEST_LINE)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _find_header(
    table: str, lines: Iterator[str], selection: Selection, label_field: str | None
) -> _Header:
    """The first line that names a column of paths. It also shows what separates the cells."""
    first, has_labels = "", False
    for number, line in enumerate(islice(lines, _LINES_TO_THE_HEADER), 1):
        if line.strip():
            first = first or f"line {number} is {line.strip()[:100]}"
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in next(cells)]
            has_labels |= columns.find_label(names, label_field) is not None
            # A row whose label happens to be `image` is no header.
            is_row = any(is_image_name(name, selection.extensions) for name in names)
            if (selection.is_former or not is_row) and (
                paths := columns.find_paths(names, selection)
            ):
                return _Header(number, delimiter, names, paths)
    raise NoPaths.of(table, first or "it is empty", has_labels=has_labels)


def _rows(
    table: str,
    lines: Iterator[str],
    header: _Header,
    column: int | None,
    text_places: list[int],
    selection: Selection,
) -> Iterator[Row]:
    """One for each image, whose label is still its cell."""
    width, of_masks = len(header.names), columns.find_mask(header.names, selection)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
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
            texts = captions.joined(captions.of_cell(cells[place]) for place in text_places)
            mask = "" if of_masks is None else columns.mask_path(cells[of_masks], selection)
            # With no path at all, the row stands as one with an empty path, and is refused.
            for path in [cells[place] for place in header.paths if cells[place]] or [""]:
                yield Row(table, line, path, "" if column is None else cells[column], texts, mask)
    except csv.Error as error:
        raise UserError(
            f"{table}, line {next_line}: a quote is not closed, or text follows it ({error})."
        ) from None
