"""Finds the classes of some sets' masks, or says why their values are unclear."""

from collections import Counter
from contextlib import closing

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.selection import some
from dist_ssl.config.mask_classes import COLOUR, MOST_CLASSES, MaskClasses, text_of
from dist_ssl.config.schema import Config
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import own_blocks, read_batches
from dist_ssl.loading.masks import WHERE, has_masks
from dist_ssl.views.masks import MaskValues

_MASKS_AT_ONCE = 256
# A code, and that of its colour if it is a place in a palette.
_Value = tuple[int, int | None]


def find_mask_classes(sets: dict[str, Dataset], config: Config, world: World) -> MaskClasses:
    """`sets` are by their names in messages. May raise Unscorable. A collective.

    Without `data.mask_classes`, every mask is read, since a class may be in only one.
    """
    for name, dataset in sets.items():
        check_masks(name, dataset, config, world)
    if config.data.mask_classes:
        return MaskClasses.of_setting(config.data.mask_classes)
    found = set().union(*(_values(name, sets[name], config, world) for name in sets))
    origin, codes = f"The masks of {' and '.join(sets)}", sorted({code for code, _ in found})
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
            "classes. Save class numbers, and not the numbers of objects or blurred edges."
        )
    if len(set(classes.stored_codes).intersection(codes)) < 2:
        raise Unscorable(
            f"{origin} hold fewer than two classes: their values are {codes}, and 255 is "
            "unlabelled. If it is a class, say so, as with data.mask_classes='{1: cell, 255: gap}'."
        )
    return classes


def check_masks(name: str, dataset: Dataset, config: Config, world: World) -> None:
    """From names alone. May raise Unscorable. A collective."""
    if not world.on_first(lambda: has_masks(dataset, config.data)):
        raise Unscorable(f"{name} has no masks. {WHERE}")
    try:
        for folder in dataset.folders.values():
            folder.check_masks()
    except UserError as error:
        raise Unscorable(f"{name}: {error}") from None


def _values(name: str, dataset: Dataset, config: Config, world: World) -> set[_Value]:
    own, found = own_blocks(dataset, _MASKS_AT_ONCE, world), set[_Value]()
    title = f"Classes in the masks of {name}"
    batches = read_batches(dataset, own, MaskValues(), config, world, title, describe=False)
    with closing(batches):
        for batch in batches:
            # Masks that are photos would have millions of values.
            for about in batch.abouts if len(found) <= MOST_CLASSES**2 else ():
                found.update((about.mask or {}).items())
    return set().union(*world.gather(found))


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
