"""The extractor of a run's checkpoint, under the settings of `eval` or `embed`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from dist_ssl.catalogue.dataset import recorded_shards, skipped_locations
from dist_ssl.config.changes import flatten
from dist_ssl.config.loading import stored_config
from dist_ssl.config.schema import Train
from dist_ssl.config.trees import Overrides
from dist_ssl.console import say
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.runs import checkpoints
from dist_ssl.trained.opening import open_checkpoint

# Credentials among `model.args` are never saved, so they may be given again.
_OPEN_SETTINGS = ("eval.", "data.", "train.timeout", "model.args")
_IN_THE_FORMAT = ("data.bands", "data.value_range")


@contextmanager
def open_extractor(
    path: Path, overrides: Overrides, world: World, backbone: nn.Module | None = None
) -> Iterator[tuple[Extractor, checkpoints.Checkpoint]]:
    """The first rank picks the checkpoint, so that all use the same one. A collective."""
    checkpoint = world.on_first(
        lambda: checkpoints.read_newest(path, [checkpoints.MODEL, checkpoints.DATA])
    )
    say(f"Using {checkpoint.path}")
    extractor = world.on_each(lambda: _build_extractor(checkpoint, overrides, world, backbone))
    with extractor.hardware.tuned():
        yield extractor, checkpoint


def _build_extractor(
    checkpoint: checkpoints.Checkpoint,
    overrides: Overrides,
    world: World,
    backbone: nn.Module | None,
) -> Extractor:
    """In true float32 whatever the run's precision, or in float64 for an fp64 run."""
    saved = checkpoint.state["config"]
    skipped = skipped_locations(
        recorded_shards(checkpoint.data["shards"]), saved["data"]["skip_shards"]
    )
    config = stored_config({**saved, "data": {**saved["data"], "skip_shards": skipped}}, overrides)
    for override in overrides:
        if not override.startswith(_OPEN_SETTINGS):
            key = override.partition("=")[0]
            raise UserError(f"{key} is fixed by the run. Here you can set eval.* and data.*.")
    for key in _IN_THE_FORMAT:
        if flatten(config)[key] != flatten(checkpoint.config())[key]:
            raise UserError(f"{key} is fixed by the run: its weights know only those pixels.")
    exact = Train(precision="fp64" if config.train.precision == "fp64" else "fp32")
    hardware = Hardware(exact, world.device)
    backbone, spec = open_checkpoint(
        checkpoint, backbone, args=config.model.args, dtype=hardware.dtype
    )
    backbone.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    spec = replace(spec, pixels=spec.pixels.taking_any(config.data.as_photos))
    return Extractor(backbone, spec, config, world, hardware)
