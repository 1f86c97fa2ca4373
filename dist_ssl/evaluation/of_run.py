"""The extractor of a run's checkpoint, under the settings of `eval` or `embed`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from dist_ssl.catalogue.dataset import recorded_shards, skipped_locations
from dist_ssl.config.loading import build_config
from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.models.backbones import build_backbone
from dist_ssl.models.weights import Weights
from dist_ssl.runs import checkpoints

_OPEN_SETTINGS = ("eval.", "data.", "train.timeout")


def open_extractor(
    path: Path, overrides: Sequence[str], world: World
) -> tuple[Extractor, checkpoints.Checkpoint]:
    """The first rank picks the checkpoint, so that all use the same one. A collective."""
    checkpoint = world.on_first(
        lambda: checkpoints.read_newest(path, [checkpoints.MODEL, checkpoints.DATA])
    )
    say(f"Using {checkpoint.path}")
    return world.on_each(lambda: build_extractor(checkpoint, overrides, world)), checkpoint


def build_extractor(
    checkpoint: checkpoints.Checkpoint, overrides: Sequence[str], world: World
) -> Extractor:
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
    dtype = torch.float64 if config.train.precision == "fp64" else torch.float32
    backbone = build_backbone(weights.spec).to(dtype)
    weights.load_into(backbone, str(checkpoint.path), prefix="")
    backbone.to(world.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    # TF32 convolutions would put the features a thousandth away from the exported model's.
    torch.backends.cudnn.allow_tf32 = False
    return Extractor(backbone, weights.spec, config, world, dtype)
