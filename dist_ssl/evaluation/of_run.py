"""The extractor of a run or any other model, under the settings of `eval` or `embed`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from dist_ssl.config.changes import PIXEL_SETTINGS, flatten
from dist_ssl.config.effects import check_as_photos, refuse_idle
from dist_ssl.config.loading import build_config, early_settings, stored_config
from dist_ssl.config.schema import Config, Train
from dist_ssl.config.trees import Overrides
from dist_ssl.console import still_working
from dist_ssl.data.catalogue.dataset import Dataset, recorded_shards, skipped_locations
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.trained.opening import Model
from dist_ssl.evaluation.trained.sources import (
    Place,
    Source,
    announce,
    check_overrides,
    find_source,
)
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.weights import Weights
from dist_ssl.runs.checkpoints import DATA, MODEL, Checkpoint

_OPEN_SETTINGS = ("eval.", "data.", "train.timeout")
_ONLY_FOR_TRAINING = ("data.train", "eval.every_epochs")
# How a new run on this data would begin. Without one, published weights are given photos.
StartOn = Callable[[Dataset, Config], tuple[BackboneSpec, Weights | None]]


class Opened(NamedTuple):
    model: Model
    # By their names in messages.
    data: dict[str, Dataset]


@contextmanager
def open_extractor(
    model: Place,
    overrides: Overrides,
    world: World,
    backbone: nn.Module | None = None,
    open_data: Callable[[Config, Source], dict[str, Dataset]] = lambda *_: {},
    start_on: StartOn | None = None,
) -> Iterator[tuple[Extractor, Opened]]:
    """The first rank reads the model, so that all use the same one. A collective.

    Published weights are fitted to the first data set that `open_data` gives.
    """
    refuse_idle(overrides, _ONLY_FOR_TRAINING)
    with still_working("Opening the model"):
        settings = early_settings(overrides).data
        source = world.on_first(lambda: find_source(model, [MODEL, DATA], settings))
        world.on_first(lambda: announce(source, settings))
    config = world.on_each(lambda: _config(source, overrides))
    data = open_data(config, source)
    with still_working("Preparing the model"):
        if start_on and not source.ours:
            start = partial(start_on, next(iter(data.values())))
            weights = world.on_first(lambda: source.weights(config, start))
        else:
            weights = world.on_each(lambda: source.weights(config))
        opened = Model(source, weights)
        extractor = world.on_each(lambda: _build_extractor(opened, config, world, backbone))
    with extractor.hardware.tuned():
        yield extractor, Opened(opened, data)


def _config(source: Source, overrides: Overrides) -> Config:
    if isinstance(source.ours, Checkpoint):
        config, trained = _of_run(source.ours, overrides), source.ours.config()
        check_overrides(overrides, (*_OPEN_SETTINGS, "model.args"), "the run")
    else:
        config, trained = source.config(overrides, _OPEN_SETTINGS), build_config({})
    for key in PIXEL_SETTINGS if source.ours else ():
        if flatten(config)[key] != flatten(trained)[key]:
            raise UserError(f"{key} is fixed by the run: its weights know only those pixels.")
    return config


def _of_run(checkpoint: Checkpoint, overrides: Overrides) -> Config:
    saved = checkpoint.state["config"]
    skipped = skipped_locations(
        recorded_shards(checkpoint.data["shards"]), saved["data"]["skip_shards"]
    )
    return stored_config({**saved, "data": {**saved["data"], "skip_shards": skipped}}, overrides)


def _build_extractor(
    model: Model, config: Config, world: World, given: nn.Module | None
) -> Extractor:
    """In true float32 whatever the run's precision, or in float64 for an fp64 run's weights."""
    is_double = all(
        it.dtype == torch.float64 for it in model.weights.tensors.values() if it.is_floating_point()
    )
    hardware = Hardware(Train(precision="fp64" if is_double else "fp32"), world.device)
    given = None if given is None else copy.deepcopy(given).cpu()
    backbone = model.build(given, dtype=hardware.dtype)
    backbone.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    check_as_photos(config, model.spec.pixels)
    spec = replace(model.spec, pixels=model.spec.pixels.taking_any(config.data.as_photos))
    text, head = model.text_encoder(hardware), model.head(hardware)
    return Extractor(backbone, spec, config, world, hardware, text, head=head)
