"""Opens a trained backbone from a run, which may still be training, or from an exported file."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.decoding.images import Photo
from dist_ssl.errors import UserError
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.weights import Weights
from dist_ssl.views.colour import Normalise
from dist_ssl.views.geometry import CentreCrop


def centre_crop(spec: BackboneSpec, fit: str) -> CentreCrop:
    return CentreCrop(spec.size, fit, tuple(round(255 * min(max(it, 0), 1)) for it in spec.mean))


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
