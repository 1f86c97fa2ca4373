"""Tables of paths whose values have types: JSON Lines and Parquet."""

import json
from collections.abc import Generator
from contextlib import closing
from functools import lru_cache
from typing import Any

from dist_ssl.data.catalogue import captions, columns, labels
from dist_ssl.data.catalogue.columns import Listing, NoPaths, Row
from dist_ssl.data.catalogue.csv_files import lines_of
from dist_ssl.data.catalogue.selection import Selection, some
from dist_ssl.errors import UserError

JSON_LINES = (".jsonl", ".ndjson")


def read(table: str, selection: Selection, label_field: str | None) -> Listing:
    @lru_cache(64)
    def wanted(names: tuple[str, ...]) -> tuple[list[str], str | None, str | None]:
        """The columns of paths, the one that holds the label, and that of masks."""
        place = columns.find_label(names, label_field)
        if place is None and label_field:
            place = columns.find(names, [label_field.partition(".")[0]])
        paths = [names[number] for number in columns.find_paths(names, selection)]
        of_masks = columns.find_mask(names, selection)
        return (
            paths,
            None if place is None else names[place],
            None if of_masks is None else names[of_masks],
        )

    if table.lower().endswith(JSON_LINES):
        records = _json_records(table)
    else:
        from dist_ssl.data.catalogue import parquet  # Late, since pyarrow is slow to import.

        records = parquet.records(table)
    rows: list[Row] = []
    path_columns: dict[str, None] = {}
    text_columns: dict[str, None] = {}
    label_column = None
    with closing(records):
        for line, record in records:
            names, column, mask_column = wanted(tuple(record))
            if not (names or rows):
                found = f"its fields are {some(list(record))}"
                raise NoPaths.of(table, found, has_labels=column is not None)
            path_columns |= dict.fromkeys(names)
            label_column = label_column or column
            label = _label(record, column, label_field, f"{table}, line {line}")
            cells = (record[name] for name in names)
            paths = [
                path for cell in cells for path in (cell if isinstance(cell, list) else [cell])
            ]
            found_paths = [path for path in paths if path and isinstance(path, str)]
            texts: captions.Captions = ()
            if selection.captions:
                texts = captions.of_record(record, selection.text_field)
                fields = captions.fields_among(list(record), selection.text_field)
                text_columns |= dict.fromkeys(fields)
            mask = columns.mask_path(record[mask_column], selection) if mask_column else ""
            rows += [Row(table, line, path, label, texts, mask) for path in found_paths or [""]]
    return Listing(rows, list(path_columns), label_column, list(text_columns))


def _label(
    record: dict[str, Any], column: str | None, label_field: str | None, place: str
) -> labels.Label | None:
    value = None if column is None else record[column]
    if label_field and isinstance(value, dict):
        value = labels.field_of(record, label_field)
    if not isinstance(value, dict | list | bytes):
        return labels.of_value(value)
    if label_field:
        raise UserError(f"{place}: the label_field {label_field} must be one number or name.")
    return None


def _json_records(table: str) -> Generator[tuple[int, dict[str, Any]], None, None]:
    with closing(lines_of(table)) as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(f"{table}, line {number}: each line must be one JSON object.")
            if record:
                yield number, record
