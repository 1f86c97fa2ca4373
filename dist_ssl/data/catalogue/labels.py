"""The one reader of labels: what a cell, a typed value or a class's name means.

Text is a name, as it is written. Only where a format has no types, as in a CSV file or a `.cls`
member, is text read as a number. A negative number marks a sample that has no label.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

# A class's name, or its number where the data gives no name. A folder's place among its siblings
# is no label: it changes when a class is absent, and `10` sorts before `2`.
Label = str | int

# A column with an empty cell is saved as floats, and numpy saves them as 3.000000e+00.
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d{1,20})?([eE][+-]?\d{1,2})?")
# Digits that may be thousands or decimals, and what a spreadsheet shows for a failed formula.
_UNCLEAR = re.compile(r"\d{1,3}([., ]\d{3})+|-?inf(inity)?|#[\w/]+[!?]", re.IGNORECASE)
_NO_NUMBER = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_PADDED, _PLAIN = re.compile(r"0\d+"), re.compile(r"0|[1-9][0-9]{0,17}")


def of_cells(
    cells: Iterable[str], *, decimal_comma: bool = False, former: bool = False
) -> dict[str, Label | None]:
    """A column's labels are all numbers or all names. None is no label."""
    texts = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in set(cells)}
    numbers = {text: _whole(text) for text in texts.values() if text.lower() not in _NO_NUMBER}
    are_numbers = None not in numbers.values()
    if are_numbers and not former:
        are_numbers = decimal_comma or not any("," in text for text in numbers)
        # `01` beside `1`, or `1,0` beside it, is meant to be another class.
        styles = defaultdict(set)
        for text, number in numbers.items():
            styles[number].add(("," in text, bool(_PADDED.fullmatch(text))))
        are_numbers &= all(len(used) == 1 for used in styles.values())
    if are_numbers:
        return {cell: _unless_negative(numbers.get(text)) for cell, text in texts.items()}
    return {cell: text or None for cell, text in texts.items()}


def unclear_among_numbers(cells: Iterable[str]) -> set[str]:
    """The cells that alone would turn a column of class numbers into one of names."""
    texts = {cell: " ".join(cell.split()) for cell in set(cells)}
    numbers = {cell for cell, text in texts.items() if _whole(text) is not None}
    others = {cell for cell, text in texts.items() if text.lower() not in _NO_NUMBER} - numbers
    return others if numbers and all(_UNCLEAR.fullmatch(texts[cell]) for cell in others) else set()


@lru_cache(2**16)
def of_text(text: str) -> Label | None:
    """A cell with no column around it."""
    return of_cells([text])[text]


def of_value(value: Any) -> Label | None:
    """From JSON, Parquet or Python."""
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return of_text(str(value))


def of_former_value(value: Any) -> Label | None:
    """As version 0.2.0 read JSON, `.cls` members and Python's values, for its runs."""
    if value is None:
        return None
    number = _former_number(str(value).removesuffix(".0"))
    return str(value) if number is None else _unless_negative(number)


def field_of(fields: Any, name: str) -> Any:
    """`a.b` goes deeper, unless a field has that very name."""
    if isinstance(fields, dict) and name in fields:
        return fields[name]
    for part in name.split("."):
        fields = fields.get(part) if isinstance(fields, dict) else None
    return fields


def plain_number(name: str) -> int | None:
    """The number that a name is in every source: `7`, but not `07` or `-7`."""
    return int(name) if _PLAIN.fullmatch(name) else None


@lru_cache(2**16)
def class_number(name: str, former: bool = False) -> int:
    """For training, which cannot list the classes first: the same in all sources and launches."""
    number = _former_number(name) if former else plain_number(name)
    if number is not None:
        return max(-1, number)
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).digest()
    # Above every class number.
    return int.from_bytes(digest[:8]) >> 2 | 1 << 62


def spell_numbers(names: Collection[str]) -> bool:
    """Whether these can stand for another set's bare numbers: each spells one, and no two alike."""
    return all(map(str.isdecimal, names)) and len(set(map(int, names))) == len(names)


def _unless_negative(number: int | None) -> int | None:
    return None if number is None or number < 0 else number


def _whole(text: str) -> int | None:
    if not _NUMBER.fullmatch(text) or _UNCLEAR.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) and abs(number) < 10**18 else None


def _former_number(text: str) -> int | None:
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else None
