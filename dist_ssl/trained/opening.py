"""Opens a trained backbone from a run, which may still be training, or from an exported file."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_ssl.config.fields import local_path, names_a_class
from dist_ssl.decoding.given import Given, open_given
from dist_ssl.decoding.images import BadImage
from dist_ssl.errors import UserError
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.own_module import check_is_like
from dist_ssl.models.weights import Weights
from dist_ssl.redaction import redact_tree
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.views.colour import Normalise
from dist_ssl.views.geometry import CentreCrop
from dist_ssl.views.pixels import OtherFormat


def centre_crop(spec: BackboneSpec, fit: str) -> CentreCrop:
    lows, highs = np.array(spec.pixels.ranges).T
    fill = spec.pixels.storable(lows + (highs - lows) * np.clip(spec.mean, 0, 1))
    return CentreCrop(spec.size, fit, tuple(fill.tolist()), spec.pixels)


@dataclass(frozen=True)
class Preprocess:
    """An image to `(C, S, S)` float32, exactly as `eval` and `embed` do it.

    It takes a Pillow image, an `(H, W, C)` array of stored values, a path or encoded bytes.
    """

    spec: BackboneSpec
    fit: str

    def __call__(self, image: Given) -> Tensor:
        spec, name = self.spec, image if isinstance(image, str | os.PathLike) else "The image"
        try:
            (view,) = centre_crop(self.spec, self.fit).cut(open_given(image, "The image"))
        except BadImage as error:
            raise UserError(f"{name} cannot be used: {error}.") from None
        except OtherFormat as error:
            raise UserError(f"{name} {error}") from None
        normalise = Normalise(spec.mean, spec.std, torch.device("cpu"), torch.float32, spec.pixels)
        return normalise(torch.from_numpy(view.copy())[None])[0].contiguous()

    def describe(self) -> dict[str, Any]:
        """For a file's metadata: enough to do the same with any library."""
        cutter = centre_crop(self.spec, self.fit)
        resize = (
            {"resize_short_side": cutter.short_side}
            if self.fit == "crop"
            else {"resize_long_side": cutter.size, "fill": cutter.fill}
        )
        # A file's name can be private, and an export is passed on.
        spec = replace(self.spec, pixels=replace(self.spec.pixels, example=""))
        return {**spec.saved(), "fit": self.fit, **resize, "interpolation": "bilinear"}


def load_backbone(
    run_or_file: str | os.PathLike[str], *, backbone: nn.Module | None = None
) -> tuple[nn.Module, Preprocess]:
    """Return a float32 model in eval mode on the CPU, and its preprocessing.

    Takes a run folder, a checkpoint, or a `.safetensors` file of ours. The weights are loaded
    into `backbone` if it is given. A run that was trained on a module object needs it, and so does
    a file with a `module:Class` backbone, since a file never causes an import.
    """
    weights = Weights.read(local_path(run_or_file, "The run or file"))
    if weights.spec is None:
        raise UserError(f"{run_or_file} was not written by dist-ssl, so its backbone is unknown.")
    if backbone is None and names_a_class(weights.spec.name) and not weights.from_run:
        raise UserError(
            f"{run_or_file} holds weights for {weights.spec.name}. Weights never cause an "
            "import: build the model yourself, and pass it as backbone=."
        )
    backbone = _module_for(weights.spec, backbone)
    weights.load_into(backbone, str(run_or_file), prefix="")
    return backbone.eval(), Preprocess(weights.spec, weights.fit)


def open_checkpoint(
    checkpoint: Checkpoint,
    backbone: nn.Module | None = None,
    *,
    args: dict[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[nn.Module, BackboneSpec]:
    """The evaluated backbone, in eval mode on the CPU. A `backbone` is copied, not changed.

    `args` is `model.args` as the user gives it again, with the credentials that were not saved.
    """
    weights = Weights.of_checkpoint(checkpoint)
    assert weights.spec is not None
    saved = redact_tree(weights.spec.args)
    for key, value in redact_tree(args or {}).items():
        if key not in saved or value != saved[key]:
            raise UserError(f"model.args.{key} is fixed by the run, but for its credentials.")
    spec = weights.spec.with_credentials(args or {})
    module = _module_for(spec, copy.deepcopy(backbone)).to("cpu", dtype)
    weights.load_into(module, str(checkpoint.path), prefix="")
    return module.eval(), spec


def _module_for(spec: BackboneSpec, given: nn.Module | None) -> nn.Module:
    if given is not None:
        check_is_like(given, spec.name)
        return given
    with torch.random.fork_rng(devices=[]):
        return build_backbone(spec)
