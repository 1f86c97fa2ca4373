"""The one reader of captions: where they lie, and what a cell, a typed value or a file means."""

import ast
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from dist_ssl.data.catalogue.labels import field_of
from dist_ssl.storage import local
from dist_ssl.storage.faults import FileFault

# Each is one line of text. They are sorted, so the order of a table's rows plays no part.
Captions = tuple[str, ...]

# `title` is the column that open_clip reads.
NAMES = ("caption", "captions", "text", "txt", "title")
MOST_BYTES = 2**20
_NUMBERED = re.compile(r"caption[_ ]?\d+", re.IGNORECASE)
_LIST = re.compile(r"\[\s*['\"].*['\"]\s*\]", re.DOTALL)


def ending_of(text_field: str | None) -> str | None:
    """That of the files or tar members with the captions. None if a field holds them."""
    name = (text_field or "txt").lower()
    is_ending = name.startswith(".") or name.rpartition(".")[2] == "txt"
    return "." + name.removeprefix(".") if is_ending else None


def fields_among(names: Sequence[str], text_field: str | None) -> list[str]:
    """The columns or JSON fields that hold the captions, whatever their case."""
    plain = {name.strip().lower(): name for name in reversed(names)}
    for wanted in (text_field, text_field.partition(".")[0]) if text_field else NAMES:
        if found := wanted if wanted in names else plain.get(wanted.lower()):
            return [found]
    return [] if text_field else [name for name in names if _NUMBERED.fullmatch(name)]


def of_value(value: Any) -> Captions:
    """From JSON, Parquet or Python: a text, or a list of them."""
    if isinstance(value, list | tuple):
        return joined(map(of_value, value))
    if not isinstance(value, str):
        return ()
    # JSON can hold half of an emoji, which no tokeniser takes.
    text = " ".join(value.encode(errors="replace").decode().split())
    return (text,) if text else ()


def of_cell(cell: str) -> Captions:
    """pandas saves a list of captions in a CSV file as Python would print it."""
    if _LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return of_value(parse(cell))
    return of_value(cell)


def of_record(record: Any, text_field: str | None) -> Captions:
    if not isinstance(record, dict):
        return ()
    values = (record[name] for name in fields_among(list(record), text_field))
    return joined(
        of_value(field_of(record, text_field) if text_field and isinstance(value, dict) else value)
        for value in values
    )


def of_files(text: bytes | None, fields: bytes | None, text_field: str | None) -> Captions:
    """From a sample's text file, which has a caption to a line, or else from its JSON."""
    in_json: Captions = ()
    if fields and not (text_field and ending_of(text_field)):
        with suppress(ValueError, RecursionError):
            in_json = of_record(json.loads(fields), text_field)
    if text is None:
        return in_json
    try:
        lines = text.decode(json.detect_encoding(text))
    except UnicodeError:
        return ()
    # img2dataset writes a caption into both files, and its line breaks are then its own.
    return in_json if in_json == of_value(lines) else of_value(re.split("[\r\n]", lines))


def beside(image_path: str, text_field: str | None) -> Captions:
    """From `a.txt` or `a.jpg.txt` beside `a.jpg`, or from `a.json`."""
    stem, ending = os.path.splitext(image_path)[0], ending_of(text_field)
    text = None
    if ending:
        text = _small_file(stem + ending) or _small_file(image_path + ending)
    return of_files(text, _small_file(stem + ".json"), text_field)


def joined(parts: Iterable[Captions]) -> Captions:
    return tuple(sorted(caption for part in parts for caption in part))


def as_lines(captions: Captions) -> str:
    return "\n".join(captions)


def from_lines(lines: str) -> Captions:
    return tuple(lines.split("\n")) if lines else ()


def _small_file(path: str) -> bytes | None:
    with suppress(FileFault), local.open_file(path) as file:
        content = file.read(MOST_BYTES + 1)
        return content if len(content) <= MOST_BYTES else None
    return None
