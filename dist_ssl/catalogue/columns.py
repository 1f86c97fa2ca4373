"""The usual names of a table's columns, and what its labels mean."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

PATHS = ("path", "file_name", "filename", "image")
LABELS = ("label", "class")
# A column with an empty cell is saved as floats, and numpy saves them as 3.000000e+00.
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d{1,20})?([eE][+-]?\d{1,2})?")
# Digits that may be thousands or decimals, and what a spreadsheet shows for a failed formula.
_UNCLEAR = re.compile(r"\d{1,3}([., ]\d{3})+|-?inf(inity)?|#[\w/]+[!?]", re.IGNORECASE)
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
    numbers = {cell: _whole(text) for cell, text in texts.items()}
    if all(it is not None or _is_blank(texts[cell]) for cell, it in numbers.items()):
        return {cell: None if it is None or it < 0 else it for cell, it in numbers.items()}
    return {cell: text or None for cell, text in texts.items()}


def unclear_among_numbers(cells: Iterable[str]) -> set[str]:
    """The cells that alone would turn a column of class numbers into one of names."""
    texts = {cell: " ".join(cell.split()) for cell in set(cells)}
    others = {cell for cell, it in texts.items() if _whole(it) is None and not _is_blank(it)}
    has_numbers = any(_whole(text) is not None for text in texts.values())
    return others if has_numbers and all(_UNCLEAR.fullmatch(texts[it]) for it in others) else set()


def _is_blank(text: str) -> bool:
    return not text or text.lower() in _NO_NUMBER


def _whole(text: str) -> int | None:
    if not _NUMBER.fullmatch(text) or _UNCLEAR.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) and abs(number) < 10**18 else None
