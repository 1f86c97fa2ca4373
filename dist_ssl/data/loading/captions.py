"""Whether a data set has captions at all, for work that depends on them."""

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue import captions
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.labels import some_in_shards
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.errors import UserError


def has_captions(dataset: Dataset, settings: Data) -> bool:
    """Of a set that was opened with captions. Of its shards, only some samples are read."""
    if any(folder.count_captions() for folder in dataset.folders.values()):
        return True
    return any(meta.captions for meta in some_in_shards(dataset, settings, None))


def where(text_field: str | None, setting: str) -> str:
    """Ends a sentence that says that there are no captions."""
    return (
        f"{f' in {text_field}' if text_field else ''}. They come from a column or JSON field named "
        f"{', '.join(captions.NAMES[:-1])} or {captions.NAMES[-1]}, from a .txt file beside each "
        f"image or in its tar sample, or from the place that {setting} names."
    )


def check_has_captions(dataset: Dataset, settings: Data, method: str) -> None:
    if has_captions(dataset, settings):
        return
    if isinstance(dataset, OwnData):
        raise UserError(
            f"{method} needs captions, and dataset= has none. Give (image, caption) pairs, with "
            "a list for several captions."
        )
    place = where(settings.text_field, "data.text_field")
    raise UserError(f"{method} needs captions, and data.train has none{place}")
