"""The usual names of a table's columns, and what its labels mean."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

PATHS = ("path", "file_name", "filename", "image")
LABELS = ("label", "class")
# A column with an empty cell is saved as floats. Three zeros could be thousands.
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})([.,]00?)?")
_NO_NUMBER = ("nan", "na", "n/a", "#n/a", "null", "none", "-")

# A class's name, or its number where the data gives no name.
Label = str | int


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


def meanings(cells: Iterable[str]) -> dict[str, Label | None]:
    """A column's labels are all numbers or all names. None is no label, as is a negative one."""
    texts = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in set(cells)}
    numbers = {cell: int(it[1]) for cell, text in texts.items() if (it := _WHOLE.fullmatch(text))}
    others = {text.lower() for cell, text in texts.items() if text and cell not in numbers}
    if others.issubset(_NO_NUMBER):
        return {cell: numbers[cell] if numbers.get(cell, -1) >= 0 else None for cell in texts}
    return {cell: text or None for cell, text in texts.items()}
