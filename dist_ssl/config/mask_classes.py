"""What the values of masks mean. It is saved with a segmenter, and with its exports."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator

UNLABELLED = 255
MOST_CLASSES = 255
# A pixel's code is its stored value, or for a colour this bit and its red, green and blue.
# A grey's code is its level, so a mask means the same when it is saved as RGB.
COLOUR = 1 << 24
# The code of a pixel that the file itself marks as unknown.
NO_DATA = -1
_LARGEST_16_BIT = 2**16 - 1
_FEW = 32

Setting = list[str] | dict[str, str | None]


def code_of(text: str) -> int:
    """Of a key of `data.mask_classes`: `7` or `#804080`."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
        return red if red == green == blue else COLOUR | int(text[1:], 16)
    if text.isdecimal() and int(text) <= _LARGEST_16_BIT:
        return int(text)
    raise ValueError(f"{text} is neither a value up to 65535 nor a colour such as '#804080'")


def text_of(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


@dataclass(frozen=True)
class MaskClasses:
    """Classes are numbered from 0, in the order of `names`."""

    names: tuple[str, ...]
    # Each code that a mask may hold, ascending, and its class's number or UNLABELLED.
    codes: tuple[int, ...]
    numbers: tuple[int, ...]
    # Whether a mask with a palette counts by its colours, and not by their places in it.
    by_colour: bool = False

    @classmethod
    def of(cls, meanings: dict[int, str | None], *, by_colour: bool = False) -> Self:
        """Codes with one name are one class. None is unlabelled, and so is 255 unless named."""
        named = dict(sorted(({NO_DATA: None, UNLABELLED: None} | meanings).items()))
        names = tuple(dict.fromkeys(name for name in named.values() if name is not None))
        numbers = (UNLABELLED if name is None else names.index(name) for name in named.values())
        return cls(names, tuple(named), tuple(numbers), by_colour)

    @classmethod
    def of_setting(cls, setting: Setting) -> Self:
        if isinstance(setting, list):
            return cls.of(dict(enumerate(setting)))
        by_colour = any(key.startswith("#") for key in setting)
        return cls.of({code_of(key): name for key, name in setting.items()}, by_colour=by_colour)

    @classmethod
    def of_values(cls, found: Collection[int]) -> Self:
        """Each class is named by its value, which is also its number unless they lie far apart."""
        values = set(found) - {NO_DATA}
        if _are_spread_to_white(sorted(values)):
            return cls.of({value: str(value) for value in values})
        values -= {UNLABELLED, _LARGEST_16_BIT}
        if values and max(values) < min(MOST_CLASSES, _FEW + 2 * len(values)):
            values = set(range(max(values) + 1))
        return cls.of({_LARGEST_16_BIT: None} | {value: str(value) for value in values})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        names, codes, numbers = (tuple(fields[key]) for key in ("names", "codes", "numbers"))
        return cls(names, codes, numbers, fields["by_colour"])

    def saved(self) -> dict[str, Any]:
        lists = {key: list(getattr(self, key)) for key in ("names", "codes", "numbers")}
        return {**lists, "by_colour": self.by_colour}

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def stored_codes(self) -> list[int]:
        """The first code of each class."""
        return [self.codes[self.numbers.index(number)] for number in range(len(self))]

    def stored(self, numbers: np.ndarray) -> np.ndarray:
        """Class numbers to the codes of the user's own masks, as uint8 where they fit."""
        return np.array(self.stored_codes, np.min_scalar_type(max(self.stored_codes)))[numbers]


def _are_spread_to_white(values: list[int]) -> bool:
    """As 0 and 255, or 0, 128 and 255, are saved to be seen. White is then a class."""
    if not (2 <= len(values) <= _FEW and values[0] == 0):
        return False
    return values[-1] in (UNLABELLED, _LARGEST_16_BIT) and int(np.ptp(np.diff(values))) <= 1


def _checked(setting: Setting) -> Setting:
    if isinstance(setting, dict) and len(set(map(code_of, setting))) < len(setting):
        raise ValueError("it gives one value twice. A grey such as '#808080' is its level, 128")
    if not 2 <= len(MaskClasses.of_setting(setting)) <= MOST_CLASSES:
        raise ValueError(f"it must name 2 to {MOST_CLASSES} classes")
    return setting


MaskClassesSetting = Annotated[Setting, AfterValidator(_checked)]
