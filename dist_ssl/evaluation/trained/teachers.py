"""Opens any model as a teacher for a run's pixels, and knows it again on a resume."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.config.methods import FrozenTeacherSettings
from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.config.schema import Config
from dist_ssl.console import counted, say
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.sources import find_source
from dist_ssl.models.backbones import BackboneSpec, SizeError, build_backbone
from dist_ssl.models.first_layer import keep_input_precision
from dist_ssl.models.initial import PixelStatistics, as_trained, have_same_bands
from dist_ssl.models.own_module import is_object_name
from dist_ssl.models.weights import Weights, spec_from_json
from dist_ssl.models.widths import Widths, widths_of

_POSITIONS = re.compile(r"pos_embed|rel_pos|relative_position")


@dataclass(frozen=True)
class Identity:
    """A teacher, and how it is fed the run's pixels."""

    digest: str
    spec: BackboneSpec
    fit: str

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["digest"], spec_from_json(saved["spec"]), saved["fit"])

    def saved(self) -> dict[str, Any]:
        return {"digest": self.digest, "spec": self.spec.saved(), "fit": self.fit}


def read_teacher(config: Config, data: PixelStatistics | Identity) -> tuple[Identity, Weights]:
    """`data` is what a new run has found of its pixels, or the teacher of a checkpoint."""
    settings = config.method
    assert isinstance(settings, FrozenTeacherSettings)
    size = {"views.size": settings.teacher_size} if settings.teacher_size else {}
    with _as_teacher():
        source = find_source(settings.teacher)
        if not source.defaults["model"].get("backbone"):
            raise UserError(
                f"{settings.teacher} was not written by dist-ssl, so its backbone is unknown. Give "
                "an export of it: dist-ssl export FILE teacher.safetensors model.backbone=NAME."
            )
        weights = source.weights(source.config(size))
    spec = weights.spec
    assert spec is not None
    if is_object_name(spec.name) or (names_a_class(spec.name) and not weights.may_import):
        raise UserError(
            f"method.teacher: {settings.teacher} holds weights for {spec.name}, and weights never "
            "cause an import. Give the folder of a run whose model.backbone names the class."
        )
    digest = _digest(weights, may_be_resampled=bool(size) or not source.ours)
    if isinstance(data, PixelStatistics):
        return Identity(digest, _fitted(spec, data, config), weights.fit), weights
    if digest != data.digest:
        raise UserError(
            f"method.teacher: the weights of {settings.teacher} have changed since this run began. "
            "Restore them to resume, or choose a new run_dir. A run that is still training makes "
            "a changing teacher: export it first."
        )
    return data, weights


def build_teacher(
    spec: BackboneSpec, weights: Weights | None, settings: FrozenTeacherSettings, dtype: torch.dtype
) -> tuple[nn.Module, Widths]:
    """On the CPU. Without `weights`, it has random ones."""
    channels = spec.pixels.channels
    with _as_teacher(), torch.random.fork_rng(devices=[]):
        module = build_backbone(spec)
        widths = widths_of(module, spec, tokens=settings.matches_patches)
        if weights:
            weights.load_into(module.to(dtype), settings.teacher, "", channels)
    if not spec.pixels.photos:
        keep_input_precision(module, channels)
    return module, widths


@contextmanager
def _as_teacher() -> Iterator[None]:
    try:
        yield
    except SizeError as error:
        raise UserError(f"method.teacher: {error.decided_by('method.teacher_size')}") from None
    except UserError as error:
        raise UserError(f"method.teacher: {error}") from None


def _fitted(spec: BackboneSpec, data: PixelStatistics, config: Config) -> BackboneSpec:
    """A teacher of photos is given other pixels as `model.init` would be."""
    ours, theirs = data.pixels, spec.pixels
    if theirs.photos:
        pixels, mean, std = as_trained(data, spec, config)
        if not ours.photos:
            say(f"The teacher knows photos, and is given {_described(ours)} scaled like those.")
        return replace(spec, mean=mean, std=std, pixels=pixels)
    if not have_same_bands(ours, theirs):
        raise UserError(
            f"method.teacher was trained on {_described(theirs)}, and this run has "
            f"{_described(ours)}. Give it images and data.bands like its own, or choose a teacher "
            "that was trained on photos."
        )
    return replace(spec, pixels=replace(ours, ranges=theirs.ranges, limits=theirs.limits))


def _described(pixels: PixelFormat) -> str:
    if pixels.photos:
        return "8-bit photos"
    channels = counted(pixels.stored_channels, "channel")
    chosen = "" if pixels.bands is None else f"bands {list(pixels.bands)} of "
    return f"{chosen}{channels} of {' or '.join(pixels.kinds)} values"


def _digest(weights: Weights, *, may_be_resampled: bool) -> str:
    """Resampled positions are left out, since another processor rounds them differently."""
    assert weights.spec
    digest = hashlib.sha256(json.dumps([weights.spec.mean, weights.spec.std]).encode())
    for name, tensor in sorted(weights.tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        if not (may_be_resampled and _POSITIONS.search(name)):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
