"""Features of `eval.train` and `eval.test`, with classes numbered alike in both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor, readable_blocks

Tag = tuple[int | None, str | None]


@dataclass
class Labelled:
    """This rank's part. In rank order, the parts are the data set in its own order."""

    features: Tensor  # (n, D) on the host
    labels: Tensor  # (n,) int64
    total: int


def open_labelled_sets(config: Config, world: World) -> tuple[Dataset, Dataset]:
    """A collective."""
    if not (config.eval.train and config.eval.test):
        raise UserError(
            "Scoring needs labelled data in both eval.train and eval.test."
        ).on_all_ranks()
    bank, test = (
        open_dataset(Search(sources, config.data, whole_names=True), world)
        for sources in (config.eval.train, config.eval.test)
    )
    return bank, test


def extract_labelled(
    extractor: Extractor, sets: tuple[Dataset, Dataset]
) -> tuple[Labelled, Labelled, list[str]]:
    """Return the bank, the test set and the class names. A collective."""
    world = extractor.world
    names = ("eval.train", "eval.test")
    parts = [_extract(extractor, dataset, name) for dataset, name in zip(sets, names, strict=True)]
    seen = [set().union(*world.gather(set(tags))) for _, tags in parts]
    # A folder that lacks a class numbers the others differently, so names go first.
    by_name = all(name is not None for tags in seen for _, name in tags)
    keys = [{tag[by_name] for tag in tags} for tags in seen]
    for name, own in zip(names, keys, strict=True):
        if not own:
            raise UserError(
                f"{name} has no labels. They come from class sub-folders, from .cls members, or "
                "from the JSON field that eval.label_field names."
            ).on_all_ranks()
    if None in keys[0] | keys[1] or not keys[0] & keys[1]:
        raise UserError(
            "eval.train and eval.test have no class in common. Label them alike."
        ).on_all_ranks()
    classes = sorted(keys[0] | keys[1])  # type: ignore[type-var]
    numbers = {key: number for number, key in enumerate(classes)}
    bank, test = (
        Labelled(
            features,
            torch.tensor([numbers[tag[by_name]] for tag in tags], dtype=torch.int64),
            sum(world.gather(len(tags))),
        )
        for features, tags in parts
    )
    return bank, test, list(map(str, classes))


def _extract(extractor: Extractor, dataset: Dataset, name: str) -> tuple[Tensor, list[Tag]]:
    world = extractor.world
    blocks = readable_blocks(dataset, extractor.config.eval.batch_size)
    own = [blocks[number] for number in world.share(len(blocks))]
    features = torch.empty(sum(map(len, own)), extractor.width, dtype=extractor.dtype)
    tags: list[Tag] = []
    unlabelled = 0
    for block in extractor.blocks(dataset, own, f"Features of {name}"):
        found = [(about.label, about.class_name) for about in block.abouts]
        keep = [row for row, tag in enumerate(found) if tag != (None, None)]
        features[len(tags) : len(tags) + len(keep)] = block.features[keep]
        tags += [found[row] for row in keep]
        unlabelled += len(found) - len(keep)
    if unlabelled := sum(world.gather(unlabelled)):
        say(f"Left out {unlabelled:,} images of {name} that have no label.")
    return features[: len(tags)], tags
