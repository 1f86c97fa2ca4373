"""Whether a data set has masks at all, for work that depends on them."""

from collections.abc import Iterable
from itertools import islice

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.inputs import some_indexes
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.errors import UserError

WHERE = (
    "They come from a folder masks/ beside images/, from a table's column mask, from a tar member "
    "such as mask.png, or from the place that data.mask_field names."
)


def check_mask_field(sets: Iterable[Dataset], settings: Data) -> None:
    if settings.mask_field and not any(has_masks(dataset, settings) for dataset in sets):
        raise UserError(
            f"data.mask_field is {settings.mask_field}, and no image has a mask in such a folder, "
            "column or tar member. Mend the name, or set it to null."
        )


def has_masks(dataset: Dataset, settings: Data) -> bool:
    """Of its shards, only the first and the last are opened."""
    if isinstance(dataset, OwnData):
        return dataset.has_masks()
    if any(folder.masks is not None for folder in dataset.folders.values()):
        return True
    return any(index.has_masks for index in islice(some_indexes(dataset, settings), 2))
