"""Opens any model: a run, which may still be training, an export, or a pretrained one by name."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.config.trees import Overrides
from dist_ssl.data.decoding.given import Given, open_given
from dist_ssl.data.decoding.images import BadImage, OtherFormat
from dist_ssl.data.views.colour import Normalise
from dist_ssl.data.views.geometry import CentreCrop
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.sources import Place, Source, find_source
from dist_ssl.evaluation.trained.text import TextEncoder
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.own_module import check_is_like
from dist_ssl.models.patches import at_any_size
from dist_ssl.models.task_heads import Head
from dist_ssl.models.text import projected
from dist_ssl.models.weights import Weights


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
            photo = open_given(image, "The image", spec.pixels.is_former)
            (view,) = centre_crop(spec, self.fit).cut(photo)
        except BadImage as error:
            raise UserError(f"{name} cannot be used: {error}.") from None
        except OtherFormat as error:
            raise UserError(f"{name} {error}") from None
        normalise = Normalise(spec.mean, spec.std, torch.device("cpu"), torch.float32, spec.pixels)
        return normalise(torch.from_numpy(view.copy())[None])[0].contiguous()

    def describe(self) -> dict[str, Any]:
        """For a file's metadata: enough to do the same with any library."""
        cutter = centre_crop(self.spec, self.fit)
        resize: dict[str, Any] = {"resize_short_side": cutter.short_side}
        if self.fit == "pad":
            resize = {"resize_long_side": cutter.size, "fill": cutter.fill}
        elif self.fit == "stretch":
            resize = {"resize_both_sides": cutter.size}
        # A file's name can be private, and an export is passed on.
        spec = replace(self.spec, pixels=replace(self.spec.pixels, example=""))
        return {**spec.saved(), "fit": self.fit, **resize, "interpolation": "bilinear"}


@dataclass(frozen=True)
class Model:
    """Weights that fit their spec. No module exists, and nothing is imported, until `build`."""

    source: Source
    weights: Weights

    @property
    def spec(self) -> BackboneSpec:
        assert self.weights.spec is not None
        return self.weights.spec

    @property
    def preprocess(self) -> Preprocess:
        return Preprocess(self.spec, self.weights.fit)

    def build(
        self,
        into: nn.Module | None = None,
        *,
        dtype: torch.dtype | None = None,
        any_size: bool = False,
    ) -> nn.Module:
        """In eval mode: a new module on the CPU, or `into`, whose weights are replaced.

        With a text tower, it is followed by the projection into the space of both.
        """
        spec, origin = self.spec, self.source.origin
        if into is not None:
            check_is_like(into, spec.name)
        elif names_a_class(spec.name) and not self.weights.may_import:
            raise UserError(
                f"{origin} holds weights for {spec.name}. Weights never cause an import: if you "
                f"trust that class, name it yourself with the setting model.backbone={spec.name}, "
                "or build the model and pass it as backbone=."
            )
        else:
            with torch.random.fork_rng(devices=[]):
                into = build_backbone(at_any_size(spec) if any_size else spec)
        self.weights.load_into(into.to(dtype) if dtype else into, origin, prefix="")
        if text := self.weights.text:
            into = projected(into, text.image_projection(dtype or torch.float32))
        return into.eval()

    def build_copy(self, given: nn.Module | None, dtype: torch.dtype) -> nn.Module:
        """As `build`, on the CPU. A user's own module is left as it is."""
        return self.build(None if given is None else copy.deepcopy(given).cpu(), dtype=dtype)

    def head(self, hardware: Hardware) -> Head | None:
        """None for a model that is not fine-tuned."""
        if not self.weights.head:
            return None
        head = self.weights.head.build(hardware.dtype)
        hardware.place(head)
        return head

    def text_encoder(self, hardware: Hardware) -> TextEncoder | None:
        """None for a model that has no text tower."""
        if not (text := self.weights.text):
            return None
        module = text.projected_tower(hardware.dtype)
        hardware.place(module)
        return TextEncoder(module, text.spec, hardware)


def open_model(model: Place, overrides: Overrides = ()) -> Model:
    """A run folder, a checkpoint, an exported file or folder, or a pretrained model's name.

    `overrides` may set `views.size`, `eval.fit`, and the credentials among `model.args`.
    """
    source = find_source(model)
    return Model(source, source.weights(source.config(overrides)))


def load_backbone(
    model: Place, overrides: Overrides | None = None, *, backbone: nn.Module | None = None
) -> tuple[nn.Module, Preprocess]:
    """Return a float32 module in eval mode on the CPU, and its preprocessing.

    Takes what `open_model` does. The weights are loaded into `backbone` if it is given. A run that
    was trained on a module object needs it. A ViT takes images of any size.
    """
    opened = open_model(model, overrides or ())
    return opened.build(backbone, any_size=True), opened.preprocess
