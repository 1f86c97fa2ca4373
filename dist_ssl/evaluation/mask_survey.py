"""Finds which samples have masks and what their classes are, or says why that is unclear."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from dist_ssl.config.mask_classes import COLOUR, MOST_CLASSES, UNLABELLED, MaskClasses, text_of
from dist_ssl.config.schema import Config
from dist_ssl.console import counted, say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.selection import some
from dist_ssl.data.loading.masks import WHERE, has_masks
from dist_ssl.data.views.masks import MaskValues
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import holdout
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import own_blocks, read_batches

_MASKS_AT_ONCE = 256
_LIGHT_GREYS = range(190, UNLABELLED)
# A code, and that of its colour if it is a place in a palette.
_Value = tuple[int, int | None]


@dataclass(frozen=True)
class Masked:
    """The samples of a data set that have masks. `name` is for messages."""

    name: str
    dataset: Dataset
    indices: np.ndarray
    # Equal for samples that must stay on one side of a split.
    units: np.ndarray
    classes: MaskClasses

    def split(self) -> tuple["Masked", "Masked"]:
        """Four fifths to fit on, and a fixed fifth to score. May raise Unscorable."""
        held = holdout.held_out(np.zeros(len(self.units), np.int64), self.units)
        if not held.any():
            raise Unscorable(
                f"{self.name} has a mask for only one image, scene or volume, so none can be held "
                "out to be scored. Give another in eval.test."
            )
        say(
            f"With no eval.test, a fixed fifth of {self.name} is scored: {held.sum():,} of "
            f"{len(held):,} images."
        )
        return self.only(~held), self.only(held)

    def stretches(self, count: int) -> np.ndarray:
        """For each sample, which of `count` parts of the data it is in. No unit is split."""
        _, firsts, unit_of = np.unique(self.units, return_index=True, return_inverse=True)
        return firsts.argsort().argsort()[unit_of] * count // len(firsts)

    def only(self, kept: np.ndarray) -> "Masked":
        return replace(self, indices=self.indices[kept], units=self.units[kept])


def find_masks(
    sets: dict[str, Dataset], config: Config, world: World, classes: MaskClasses | None = None
) -> list[Masked]:
    """`sets` are by their names in messages, and share their classes: those that are given, else
    those of `data.mask_classes`, else the masks' values. May raise Unscorable. A collective.

    Every mask is read, since a class may be in only one.
    """
    for name, dataset in sets.items():
        _check_names(name, dataset, config, world)
    if classes is None and config.data.mask_classes:
        classes = MaskClasses.of_setting(config.data.mask_classes)
    surveys = {name: _survey(name, sets[name], classes, config, world) for name in sets}
    found = set().union(*(values for values, _ in surveys.values()))
    classes = classes or _classes_of(found, f"The masks of {' and '.join(sets)}")
    say(f"The masks have {len(classes)} classes: {some(classes.names)}.")
    return [
        Masked(name, sets[name], indices, units, classes)
        for name, (_, (indices, units)) in surveys.items()
    ]


def _classes_of(found: set[_Value], origin: str) -> MaskClasses:
    codes = sorted({code for code, _ in found})
    if codes and codes[-1] >= COLOUR:
        raise Unscorable(f"{origin} hold colours, not class numbers. {_name_colours(codes)}")
    if colours := _colours_of_palettes_that_differ(found):
        raise Unscorable(
            f"{origin} have palettes that give one colour different numbers, as an optimiser of "
            f"PNG files leaves them. {_name_colours(colours)}"
        )
    classes = MaskClasses.of_values(codes) if len(codes) <= MOST_CLASSES + 1 else None
    if classes is None or len(classes) > MOST_CLASSES:
        raise Unscorable(
            f"{origin} hold {len(codes):,} different values, and the limit is {MOST_CLASSES} "
            "classes. Save the numbers of classes, and not those of objects."
        )
    is_near_white = any(code in _LIGHT_GREYS for code in codes)
    if is_near_white and UNLABELLED in codes and UNLABELLED not in classes.stored_codes:
        raise Unscorable(
            f"{origin} hold greys up to white ({some(list(map(str, codes)))}), as blurred edges "
            "give. Resize masks only by their nearest pixel. If these are classes, list them in "
            "data.mask_classes."
        )
    if len(set(classes.stored_codes).intersection(codes)) < 2:
        raise Unscorable(
            f"{origin} hold fewer than two classes: their values are {codes}, and 255 is "
            "unlabelled. If it is a class, say so, as with data.mask_classes='{1: cell, 255: gap}'."
        )
    return classes


def _check_names(name: str, dataset: Dataset, config: Config, world: World) -> None:
    if not world.on_first(lambda: has_masks(dataset, config.data)):
        raise Unscorable(f"{name} has no masks. {WHERE}")
    try:
        for folder in dataset.folders.values():
            folder.check_masks()
    except UserError as error:
        raise Unscorable(f"{name}: {error}") from None


def _survey(
    name: str, dataset: Dataset, classes: MaskClasses | None, config: Config, world: World
) -> tuple[set[_Value], np.ndarray]:
    """The masks' values, and `(2, N)`: the index and the unit of each sample that has a mask."""
    own, cutter = own_blocks(dataset, _MASKS_AT_ONCE, world), MaskValues(classes=classes)
    found: set[_Value] = set()
    samples, without = [np.empty((2, 0), np.int64)], 0
    batches = read_batches(dataset, own, cutter, config, world, f"Masks of {name}")
    with closing(batches):
        for batch in batches:
            for meta in batch.metadata:
                if meta.fault:
                    say(f"Left out {meta.fault}.", any_rank=True)
                elif meta.mask is None:
                    without += 1
                elif len(found) <= MOST_CLASSES**2:  # Masks that are photos would give millions.
                    found.update(meta.mask.items())
            indices = batch.plan.indices
            has_mask = [meta.mask is not None for meta in batch.metadata]
            units = holdout.units_of(batch.metadata, indices)
            samples.append(np.stack([indices, units])[:, has_mask])
    if without := sum(world.gather(without)):
        say(f"{name} has {counted(without, 'image')} with no mask, taken as unlabelled.")
    return set().union(*world.gather(found)), np.hstack(world.gather(np.hstack(samples)))


def _colours_of_palettes_that_differ(found: set[_Value]) -> list[int]:
    """Empty unless a number has several colours, and one of those several numbers."""
    pairs = [(number, colour) for number, colour in found if colour is not None]
    numbers, colours = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    is_mixed = any(numbers[number] > 1 and colours[colour] > 1 for number, colour in pairs)
    return sorted(colours) if is_mixed else []


def _name_colours(codes: list[int]) -> str:
    texts = [text_of(code if code >= COLOUR else COLOUR + code * 0x010101) for code in codes]
    return (
        f"They have {some(texts)}. Name each, or give it null if it is unlabelled, as with "
        f'data.mask_classes=\'{{"{texts[0]}": background, "{texts[-1]}": road}}\'.'
    )
