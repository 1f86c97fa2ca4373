"""Opens a trained backbone from a run, which may still be training, or from an exported file."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.config.loading import build_config
from dist_ssl.console import say
from dist_ssl.data.dataset import recorded_shards, skipped_locations
from dist_ssl.data.images import Photo
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor, centre_crop
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.weights import Weights
from dist_ssl.runs import checkpoints
from dist_ssl.views.colour import Normalise

_OPEN_SETTINGS = ("eval.", "data.", "train.timeout")


@dataclass(frozen=True)
class Preprocess:
    """A Pillow image or a path to `(3, S, S)` float32, exactly as `eval` and `embed` do it."""

    spec: BackboneSpec
    fit: str

    def __call__(self, image: Image.Image | str | os.PathLike[str]) -> Tensor:
        photo = Photo(image if isinstance(image, Image.Image) else Path(image).read_bytes())
        (view,) = centre_crop(self.spec, self.fit).cut(photo)
        normalise = Normalise(self.spec.mean, self.spec.std, torch.device("cpu"), torch.float32)
        return normalise(torch.from_numpy(np.array(view))[None])[0].contiguous()

    def describe(self) -> dict[str, Any]:
        """For a file's metadata: enough to do the same with any library."""
        cutter = centre_crop(self.spec, self.fit)
        resize = (
            {"resize_short_side": cutter.short_side}
            if self.fit == "crop"
            else {"resize_long_side": cutter.size, "fill": cutter.fill}
        )
        return {**asdict(self.spec), "fit": self.fit, **resize, "interpolation": "bilinear"}


def load_backbone(
    run_or_file: str | os.PathLike[str], *, backbone: nn.Module | None = None
) -> tuple[nn.Module, Preprocess]:
    """Return a float32 model in eval mode on the CPU, and its preprocessing.

    Takes a run folder, a checkpoint, or a `.safetensors` file of ours. A file never causes an
    import, so for one with a `module:Class` backbone, pass your own instance as `backbone`.
    """
    weights = Weights.read(Path(run_or_file).expanduser())
    if weights.spec is None:
        raise UserError(f"{run_or_file} was not written by dist-ssl, so its backbone is unknown.")
    if backbone is None:
        if names_a_class(weights.spec.name) and not weights.from_run:
            raise UserError(
                f"{run_or_file} holds weights for {weights.spec.name}. Weights never cause an "
                "import: build the model yourself, and pass it as backbone=."
            )
        with torch.random.fork_rng(devices=[]):
            backbone = build_backbone(weights.spec)
    weights.load_into(backbone, str(run_or_file), prefix="")
    return backbone.eval(), Preprocess(weights.spec, weights.fit)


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
