"""Finds the classes of the training data, and gives a new head the weights of a linear probe."""

from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Config, Eval
from dist_ssl.console import say, still_working
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.labels import class_number
from dist_ssl.data.loading.labels import class_of
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.views.geometry import NoViews
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.classes import Labels, check_bank
from dist_ssl.evaluation.features import (
    Extractor,
    join_on_first,
    own_blocks,
    read_batches,
    readable_blocks,
)
from dist_ssl.evaluation.mask_survey import Masked, find_masks
from dist_ssl.evaluation.patch_probe import fit_patch_probe
from dist_ssl.evaluation.probe import Probe
from dist_ssl.methods.needs import Needs
from dist_ssl.models.modes import evaluating
from dist_ssl.models.task_heads import Classes
from dist_ssl.randomness import mix
from dist_ssl.training.state import State

_LABELS_AT_ONCE = 1024
_IMAGES_FOR_THE_PROBE = 16384
_PROBES_BATCH = 32
_MOST_DEVIATION = 2.0


class Survey(NamedTuple):
    classes: Classes
    # What a probe is fitted on: the samples with masks, or the indices of some with labels.
    samples: Masked | np.ndarray
    # For labels: how many images each class has.
    counts: Tensor | None = None


def survey_classes(
    dataset: Dataset, known: Classes | None, config: Config, world: World
) -> Survey | None:
    """None if the method needs none. A continued run keeps its `known` ones. A collective."""
    needs = Needs.of(config.method)
    if needs.masks:
        (masked,) = find_masks(
            {"data.train": dataset}, config, world, known.masks if known else None
        )
        return Survey(Classes(masked.classes.names, masked.classes), masked)
    if not needs.classes:
        return None
    counts, sample = _count_labels(dataset, _for_training_data(config), world)
    names = tuple(sorted(counts, key=_in_natural_order))
    if known and (new := [name for name in names if name not in known.names]):
        raise UserError(
            f"data.train has the class {new[0]}, which the head of train.continue_from lacks. For "
            "a new head, give that run as model.init."
        ).on_all_ranks()
    classes = known or Classes(names)
    check_bank(Labels("data.train", classes.names))
    each = [counts[name] for name in classes.names]
    sizes = " to ".join(f"{size:,}" for size in sorted({min(each), max(each)}))
    say(f"{len(classes):,} classes, with {sizes} images each.")
    if unlabelled := sum(map(len, readable_blocks(dataset, len(dataset)))) - counts.total():
        say(f"{unlabelled:,} images have no label, and add nothing to the loss.")
    return Survey(classes, sample, torch.tensor(each))


def fit_head(
    state: State, dataset: Dataset, survey: Survey, hardware: Hardware, world: World
) -> None:
    """A head that began at random would first pull the backbone's features apart. A collective."""
    network, config = state.network, _for_training_data(state.config)
    extractor = Extractor(network.backbone, state.spec, config, world, hardware)
    with evaluating(network.backbone), still_working("Fitting the head"):
        if isinstance(survey.samples, Masked):
            probe, counts, *_ = fit_patch_probe(extractor, survey.samples)
        else:
            assert survey.counts is not None
            probe = _fit_probe(extractor, dataset, survey.samples, survey.classes)
            counts = survey.counts
    network.method.start_from(probe, counts)


def _for_training_data(config: Config) -> Config:
    """Settings under `eval` may change between launches, and must not change the run."""
    settings = Eval(label_field=config.data.label_field, batch_size=_PROBES_BATCH)
    return config.model_copy(update={"eval": settings})


def _in_natural_order(name: str) -> tuple[int, str]:
    """Numbers by their value, and then words."""
    return min(class_number(name), 1 << 62), name


def _count_labels(
    dataset: Dataset, config: Config, world: World
) -> tuple[Counter[str], np.ndarray]:
    """Reads every label, and no image. The sample is the same on any number of ranks."""
    counts, sample = Counter[str](), np.empty(0, np.int64)
    own = own_blocks(dataset, _LABELS_AT_ONCE, world)
    batches = read_batches(dataset, own, NoViews(), config, world, "Listing the classes")
    with closing(batches):
        for batch in batches:
            rows = [row for row, meta in enumerate(batch.metadata) if class_of(meta) >= 0]
            counts.update(_name(batch.metadata[row]) for row in rows)
            sample = _fixed_sample(np.append(sample, batch.plan.indices[rows]))
    return sum(world.gather(counts), Counter()), _fixed_sample(np.concatenate(world.gather(sample)))


def _name(meta: Metadata) -> str:
    return str(meta.class_name or meta.label)


def _fixed_sample(indices: np.ndarray) -> np.ndarray:
    """Those with the lowest hashes, in the data's order."""
    return np.sort(indices[mix(indices).argsort(kind="stable")[:_IMAGES_FOR_THE_PROBE]])


def _fit_probe(
    extractor: Extractor, dataset: Dataset, sample: np.ndarray, classes: Classes
) -> nn.Linear:
    """One rank fits it, on rows in the data's own order."""
    world, places = extractor.world, {name: place for place, name in enumerate(classes.names)}
    batches = np.split(sample, range(_PROBES_BATCH, len(sample), _PROBES_BATCH))
    own = [batches[number] for number in world.share(len(batches))]
    blocks = list(extractor.blocks(dataset, own, "Features for the head"))
    none = torch.empty(0, extractor.width, dtype=extractor.dtype)
    features = join_on_first(torch.cat([none, *(block.features for block in blocks)]), world)
    numbers = [places[_name(meta)] for block in blocks for meta in block.metadata]
    labels = join_on_first(torch.tensor(numbers, dtype=torch.int64), world)

    def fit() -> nn.Linear:
        if not len(labels):
            raise UserError("None of the labelled images of data.train can be read.")
        epochs = extractor.config.eval.probe_epochs
        probe = Probe(features, labels, len(places), epochs, 0.0, world.device)
        return _softened(probe.linear(), features)

    return world.on_first(fit)


def _softened(probe: nn.Linear, features: Tensor) -> nn.Linear:
    """With the same answers, and logits whose deviation between the classes is bounded.

    A probe that is sure of the few images it knows would leave the backbone little to learn.
    """
    parts = features.split(_LABELS_AT_ONCE)
    deviation = torch.cat([probe(part.double()).std(1, correction=0) for part in parts]).mean()
    for weight in probe.parameters():
        weight.div_((deviation / _MOST_DEVIATION).clamp(min=1))
    return probe
