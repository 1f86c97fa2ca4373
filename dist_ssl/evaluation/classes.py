"""Decides which labels of `eval.train` and `eval.test` mean the same, or refuses to guess."""

import difflib
from collections.abc import Collection
from typing import NamedTuple

from dist_ssl.data.catalogue.labels import Label, spell_numbers
from dist_ssl.data.catalogue.selection import some
from dist_ssl.data.catalogue.splits import splits_among
from dist_ssl.errors import UserError

_TOO_HIGH = "If the class folders lie one level further down, give the folder that holds them."


class Unscorable(UserError):
    """These sets cannot be scored. All ranks raise it together, and training could go on."""

    shared = True


class Labels(NamedTuple):
    """The labels that occur in a set, and how a message calls that set."""

    origin: str
    found: Collection[Label]
    # As `Selection.is_former`.
    is_former: bool = False


def match_classes(bank: Labels, test: Labels) -> tuple[list[str], dict[Label, int]]:
    """Return the classes' names, and each label's place among them."""
    for side in (bank, test):
        if not side.found:
            raise Unscorable(
                f"{side.origin} has no labels. They come from class sub-folders, from .cls "
                "members, from a table's label or class column, or from the JSON field or column "
                "that eval.label_field names."
            )
    meanings = _meanings(bank, test)
    classes = sorted({meanings[label] for label in bank.found})
    names = list(map(str, classes))
    check_bank(bank._replace(found=names))
    places = {meaning: place for place, meaning in enumerate(classes)}
    if unknown := {str(label) for label in test.found if meanings[label] not in places}:
        nearest = difflib.get_close_matches(min(unknown), names, n=1)
        hint = f" Is {min(unknown)} meant to be {nearest[0]}?" if nearest else ""
        too_high = f" {_TOO_HIGH}" if len(unknown) == len(test.found) else ""
        raise Unscorable(
            f"{test.origin} has classes that {bank.origin} lacks: {_some(unknown)}.{hint} Name "
            f"them alike in both, or take them out of eval.test.{too_high}"
        )
    return names, {label: places[meaning] for label, meaning in meanings.items()}


def check_bank(bank: Labels) -> None:
    """Refuse classes on which any features would score well."""
    if len(bank.found) == 1:
        raise Unscorable(
            f"{bank.origin} has the one class {_some(bank.found)}, and a score needs two. "
            + _TOO_HIGH
        )
    splits = splits_among(list(map(str, bank.found)))
    if splits and (len(splits) == len(bank.found) or not bank.is_former):
        raise Unscorable(
            f"{bank.origin} holds the splits {_some(splits)}, not classes. {_TOO_HIGH}"
        )


def _meanings(bank: Labels, test: Labels) -> dict[Label, Label]:
    """Names mean themselves. Beside bare numbers, every name must spell a number."""
    labels = {*bank.found, *test.found}
    numbered = [side for side in (bank, test) if any(isinstance(one, int) for one in side.found)]
    if not numbered:
        return {label: label for label in labels}
    for side in (bank, test):
        names = [label for label in side.found if isinstance(label, str)]
        if not (all(map(str.isdecimal, names)) if side.is_former else spell_numbers(names)):
            raise Unscorable(
                f"{numbered[0].origin} has class numbers with no names, and {side.origin} has "
                f"names ({_some(names)}), so they cannot be matched. Name the class folders by "
                "their numbers, or take names from the samples' JSON with eval.label_field."
            )
    return {label: int(label) for label in labels}


def _some(labels: Collection[Label]) -> str:
    return some(sorted(map(str, labels)))
