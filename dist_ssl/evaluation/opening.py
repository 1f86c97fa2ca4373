"""Opens any model on all ranks, under the settings of `eval`, `embed` or `predict`."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from dist_ssl.config.changes import PIXEL_SETTINGS, flatten
from dist_ssl.config.effects import check_as_photos, refuse_unused
from dist_ssl.config.loading import build_config, early_settings, stored_config
from dist_ssl.config.schema import Config, Train
from dist_ssl.config.trees import Overrides
from dist_ssl.console import say, still_working
from dist_ssl.data.catalogue.dataset import Dataset, recorded_shards, skipped_locations
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.pixel_survey import find_pixels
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
from dist_ssl.models.initial import initial_weights
from dist_ssl.models.pixels_in_words import describe
from dist_ssl.models.weights import Weights
from dist_ssl.runs.checkpoints import DATA, MODEL, Checkpoint

_OPEN_SETTINGS = ("eval.", "data.", "train.timeout")
_ONLY_FOR_TRAINING = ("data.train", "eval.every_epochs")


def find_model(model: Place, overrides: Overrides, world: World) -> tuple[Source, Config]:
    """The first rank reads the model, so that all use the same one. A collective."""
    refuse_unused(overrides, _ONLY_FOR_TRAINING)
    with still_working("Opening the model"):
        settings = early_settings(overrides).data
        source = world.on_first(lambda: find_source(model, [MODEL, DATA], settings))
        world.on_first(lambda: announce(source, settings))
    return source, world.on_each(lambda: _config(source, overrides))


def open_extractor(
    source: Source, config: Config, dataset: Dataset, world: World, backbone: nn.Module | None
) -> tuple[Extractor, Model]:
    """Published weights are fitted to the pixels of `dataset`. A collective."""
    with still_working("Preparing the model"):
        if source.ours:
            weights = world.on_each(lambda: source.weights(config))
        else:
            weights = world.on_first(lambda: source.weights(config, partial(_start_on, dataset)))
        model = Model(source, weights)
        return world.on_each(lambda: _build_extractor(model, config, world, backbone)), model


def _start_on(dataset: Dataset, config: Config) -> tuple[BackboneSpec, Weights | None]:
    """As a new run on this data would begin."""
    batch_size = min(config.train.batch_size, len(dataset))
    order = Order(dataset.counts, config.seed, batch_size, config.data.lanes)
    spec, weights = initial_weights(config, found=find_pixels(dataset, order, config))
    say(describe(spec))
    return spec, weights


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
    tensors = model.weights.tensors.values()
    is_double = all(
        tensor.dtype == torch.float64 for tensor in tensors if tensor.is_floating_point()
    )
    hardware = Hardware(Train(precision="fp64" if is_double else "fp32"), world.device)
    backbone = model.build_copy(given, hardware.dtype)
    backbone.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    check_as_photos(config, model.spec.pixels)
    spec = replace(model.spec, pixels=model.spec.pixels.taking_any(config.data.as_photos))
    text, head = model.text_encoder(hardware), model.head(hardware)
    return Extractor(backbone, spec, config, world, hardware, text, head=head)
