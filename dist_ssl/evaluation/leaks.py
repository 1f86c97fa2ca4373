"""No image is scored if a run trains with its label."""

import os
from collections.abc import Sequence

import numpy as np

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.loading.sampling import look_at, spread_indices, spread_shards
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor, fingerprints_of
from dist_ssl.methods import is_supervised
from dist_ssl.methods.needs import Needs

_IMAGES, _MOST_BYTES = 512, 2**27


def uses_labels(config: Config) -> bool:
    """Under `data.pairs`, the images of a class are each other's partners."""
    return config.data.pairs or is_supervised(config.method)


def check_listings(config: Config, trained: Dataset, scored: Dataset) -> None:
    """Finds every shard and file that both sets name. For a run that `uses_labels`."""
    # A tar's pairs are its samples' own images, whatever their labels.
    shards = trained.shards if is_supervised(config.method) else []
    check_shards(config, [shard for shard in shards if shard.url not in trained.folders], scored)
    labelled = ImageFolder.real_paths if _uses_masks(config) else ImageFolder.labelled_files
    ours = {path for folder in scored.folders.values() for path in labelled(folder)}
    for folder in trained.folders.values() if ours else ():
        if not (is_supervised(config.method) or folder.has_classes_as_groups):
            continue
        if shared := next((path for path in labelled(folder) if path in ours), None):
            raise _leak(config, shared)


def check_shards(config: Config, trained: Sequence[Shard], scored: Dataset) -> None:
    if shared := _shared_shard(trained, scored):
        raise _leak(config, shared)


def warn_of_shared_captions(trained: Dataset, scored: Dataset) -> None:
    """Finds every shard and file that both sets name."""
    ours = {path for folder in scored.folders.values() for path in folder.real_paths()}
    theirs = (path for folder in trained.folders.values() for path in folder.real_paths())
    shared_file = next((path for path in theirs if path in ours), None) if ours else None
    if shared := shared_file or _shared_shard(trained.shards, scored):
        say(
            f"Warning: data.train holds images that are scored, such as {shared}. Their recall "
            "shows what the run has learnt by heart. Set eval.test to other images."
        )


def _shared_shard(trained: Sequence[Shard], scored: Dataset) -> str | None:
    def names(shard: Shard) -> set[str]:
        is_read = shard.count and not shard.skipped
        return {os.path.realpath(shard.location), shard.digest or ""} - {""} if is_read else set()

    known = set().union(*map(names, trained))
    return next((shard.location for shard in scored.shards if names(shard) & known), None)


def check_copies(extractor: Extractor, trained: Dataset, scored: np.ndarray) -> None:
    """Looks for a fixed sample of the training data among the fingerprints or units `scored`."""
    config = extractor.config

    def look(photo: Photo, _: int) -> int | None:
        (view,) = extractor.cutter.cut(photo)
        # Blank images are alike by chance.
        is_blank = (view == view[0, 0]).all()
        return None if is_blank else int(fingerprints_of(np.ascontiguousarray(view)[None])[0])

    indices = spread_indices(trained, spread_shards(trained, _IMAGES), _IMAGES)
    pixels, found = extractor.spec.pixels, set(scored.tolist())
    field = config.data.label_field
    seen = look_at(
        trained, indices, config, look, pixels, _MOST_BYTES, describe=True, label_field=field
    )
    labelled = [each for each in seen if each.meta.meaning is not None or _uses_masks(config)]
    # Where several groups have one label, it is not the labels that make the pairs.
    are_groups = len({each.meta.meaning for each in labelled}) == len(labelled)
    copies = [
        each.name
        for each in labelled
        if each.result in found or (each.meta.place and each.meta.place.group in found)
    ]
    if copies and (is_supervised(config.method) or are_groups):
        raise _leak(config, copies[0])


def _uses_masks(config: Config) -> bool:
    return Needs.of(config.method).masks


def _leak(config: Config, example: str) -> Unscorable:
    user = config.method.name if is_supervised(config.method) else "data.pairs"
    scored = "eval.test" if config.eval.test else "eval.train"
    return Unscorable(
        f"{user} trains with the labels of images that {scored} would score, such as {example}. "
        "That score would mean nothing. Set eval.test to images that data.train does not hold."
    )
