"""A model to distil, as the step runs it. It is no part of the network, and so of no checkpoint."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.methods import FrozenTeacherSettings
from dist_ssl.data.views.colour import Normalise
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.evaluation.trained.teachers import Identity
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.tokens import FeatureFunction, Features, pooled_only, token_reader
from dist_ssl.models.widths import Widths


@fused
def resized(images: Tensor, side: int) -> Tensor:
    """`(N, C, S, S)` to `(N, C, side, side)`, where `side` is at most S."""
    if images.shape[-1] == side:
        return images
    smaller = F.interpolate(images, side, mode="bilinear", antialias=True)
    return smaller.contiguous(memory_format=torch.channels_last)


class FrozenTeacher:
    """Takes `module` over, and moves it to the device."""

    def __init__(
        self,
        module: nn.Module,
        identity: Identity,
        widths: Widths,
        settings: FrozenTeacherSettings,
        student: BackboneSpec,
        hardware: Hardware,
    ) -> None:
        self.identity, self.widths, self.hardware = identity, widths, hardware
        self.settings, self.sees_each_view = settings, settings.teacher_pass == "each_view"
        pixels = identity.spec.pixels.taking_any(student.pixels.takes_any)
        self.spec = spec = replace(identity.spec, pixels=pixels)
        self.module = module.eval().requires_grad_(False)
        hardware.place(module)
        self._read = token_reader(module, hides_patches=False) if widths.tokens else pooled_only
        self._normalise = Normalise(spec.mean, spec.std, hardware.device, hardware.dtype, pixels)
        self._conversion = torch.from_numpy(_conversion(student, spec))[..., None, None].to(
            hardware.device, hardware.dtype
        )

    def of_pixels(self, pixels: Tensor) -> Features:
        """Of `(N, S, S, bytes of a pixel)` uint8 on the host, at the teacher's size."""
        return self._features(self._normalise(self.hardware.upload(pixels)))

    def of_views(self, images: Tensor) -> Features:
        """Of `(N, C, S, S)` in the student's normalisation, at the teacher's size or larger."""
        return self._features(_converted(resized(images, self.spec.size), self._conversion))

    def release(self) -> None:
        """Give up the weights' memory, once all features are stored."""
        self.module.to("meta")

    def _features(self, images: Tensor) -> Features:
        with torch.no_grad(), self.hardware.autocast():
            return _run(self._read, self.module, images)


def _conversion(student: BackboneSpec, teacher: BackboneSpec) -> np.ndarray:
    """`(4, C)`: the scale and shift from one's input to the other's, and the latter's bounds."""

    def in_stored_values(spec: BackboneSpec) -> tuple[np.ndarray, np.ndarray]:
        lows, highs = np.array(spec.pixels.ranges).T
        return lows + (highs - lows) * spec.mean, (highs - lows) * spec.std

    (mean, std), (own_mean, own_std) = map(in_stored_values, (student, teacher))
    bounds = (np.array(teacher.pixels.limits)[:, None] - teacher.mean) / teacher.std
    return np.vstack([std / own_std, (mean - own_mean) / own_std, bounds])


@fused
def _converted(images: Tensor, conversion: Tensor) -> Tensor:
    scale, shift, least, most = conversion
    return torch.addcmul(shift, images, scale).clamp_(least, most)


@fused
def _run(read: FeatureFunction, module: nn.Module, images: Tensor) -> Features:
    return read(module, images, None, None)
