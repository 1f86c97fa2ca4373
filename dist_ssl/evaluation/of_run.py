"""The extractor of a run's checkpoint, under the settings of `eval` or `embed`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_ssl.catalogue.dataset import recorded_shards, skipped_locations
from dist_ssl.config.loading import build_config
from dist_ssl.config.schema import Train
from dist_ssl.console import say
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.models.backbones import build_backbone
from dist_ssl.models.weights import Weights
from dist_ssl.runs import checkpoints

Overrides = Sequence[str] | Mapping[str, Any]
_OPEN_SETTINGS = ("eval.", "data.", "train.timeout")


@contextmanager
def open_extractor(
    path: Path, overrides: Overrides, world: World, backbone: nn.Module | None = None
) -> Iterator[tuple[Extractor, checkpoints.Checkpoint]]:
    """The first rank picks the checkpoint, so that all use the same one. A collective."""
    checkpoint = world.on_first(
        lambda: checkpoints.read_newest(path, [checkpoints.MODEL, checkpoints.DATA])
    )
    say(f"Using {checkpoint.path}")
    extractor = world.on_each(lambda: build_extractor(checkpoint, overrides, world, backbone))
    # TF32 convolutions would put the features a thousandth away from the exported model's.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield extractor, checkpoint


def build_extractor(
    checkpoint: checkpoints.Checkpoint,
    overrides: Overrides,
    world: World,
    backbone: nn.Module | None = None,
) -> Extractor:
    """In true float32 whatever the run's precision, or in float64 for an fp64 run."""
    saved = checkpoint.state["config"]
    skipped = skipped_locations(
        recorded_shards(checkpoint.data["shards"]), saved["data"]["skip_shards"]
    )
    config = build_config({**saved, "data": {**saved["data"], "skip_shards": skipped}}, overrides)
    for override in overrides:
        if not override.startswith(_OPEN_SETTINGS):
            key = override.partition("=")[0]
            raise UserError(f"{key} is fixed by the run. Here you can set eval.* and data.*.")
    weights = Weights.of_checkpoint(checkpoint)
    assert weights.spec is not None
    exact = Train(precision="fp64" if config.train.precision == "fp64" else "fp32")
    hardware = Hardware(exact, world.device)
    with torch.random.fork_rng(devices=[]):
        backbone = build_backbone(weights.spec) if backbone is None else copy.deepcopy(backbone)
    backbone.to(hardware.dtype)
    weights.load_into(backbone, str(checkpoint.path), prefix="")
    backbone.to(world.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    return Extractor(backbone, weights.spec, config, world, hardware)
