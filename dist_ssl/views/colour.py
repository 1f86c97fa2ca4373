"""Colour, blur and normalisation of a batch on its device, with parameters for each image.

Images are `(N, 3, H, W)` floats in [0, 1]. Shapes never depend on the draws, so a GPU runs one
compiled graph; an image that skips an operation gets parameters that leave it as it is.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.config.schema import Views
from dist_ssl.randomness import Purpose, uniforms

_LUMA = (0.2989, 0.587, 0.114)
_SIGMA = (0.1, 2.0)
_LARGEST_RADIUS = 6  # three times the largest sigma
# Columns of the parameters: three blends of three weights each, then these.
HUE, GREY, SIGMA, SOLARIZE, PARAMETERS = 9, 10, 11, 12, 13
# Floats in a piece that stays in a CPU core's cache through all operations.
_CPU_PIECE = 300_000


def draw_parameters(views: Views, view: int, seeds: np.ndarray) -> np.ndarray:
    """`(N,)` seeds of one view to `(N, PARAMETERS)` float64.

    Brightness, contrast and saturation come in a random order. Hue comes last: it commutes with
    them but for clipping and the grey level, and a fixed place lets it run once, not four times.
    """
    draws = uniforms(seeds, Purpose.COLOUR, 12)
    jittered = draws[:, :1] < views.jitter_probability
    strength = np.array(views.jitter[:3])
    least = np.maximum(1 - strength, 0)
    factors = np.where(jittered, least + (1 + strength - least) * draws[:, 1:4], 1)
    blends = np.zeros((len(seeds), 3, 3))
    blends[:, :, 0] = factors
    blends[:, 1, 2] = 1 - factors[:, 1]
    blends[:, 2, 1] = 1 - factors[:, 2]
    order = draws[:, 4:7].argsort(axis=1)
    blur = views.blur[view] if view < 2 else sum(views.blur) / 2
    parameters = np.empty((len(seeds), PARAMETERS))
    parameters[:, :HUE] = np.take_along_axis(blends, order[:, :, None], axis=1).reshape(-1, HUE)
    parameters[:, HUE] = jittered[:, 0] * views.jitter[3] * (2 * draws[:, 7] - 1)
    parameters[:, GREY] = draws[:, 8] < views.grey
    sigma = _SIGMA[0] + (_SIGMA[1] - _SIGMA[0]) * draws[:, 10]
    parameters[:, SIGMA] = (draws[:, 9] < blur) * sigma
    parameters[:, SOLARIZE] = draws[:, 11] < (views.solarize[view] if view < 2 else 0)
    return parameters


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def blend(images: Tensor, weights: Tensor) -> Tensor:
    """Mix by `(N, 3)` weights: the image, its grey, its mean grey. Overwrites `images`.

    Brightness, contrast, saturation and greyscale are all such a mix.
    """
    own, of_grey, of_mean = (_each(column) for column in weights.unbind(1))
    grey = luma(images)
    offset = grey.mean((2, 3), keepdim=True) * of_mean
    return images.mul_(own).add_(grey.mul_(of_grey).add_(offset)).clamp_(0, 1)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue by `(N,)` turns in [-0.5, 0.5], keeping HSV's saturation and value."""
    red, green, blue = images.split(1, dim=1)
    higher, lower = torch.maximum(green, blue), torch.minimum(green, blue)
    top, bottom = torch.maximum(red, higher), torch.minimum(red, lower)
    chroma = top - bottom
    # The way from red round the colour hexagon, in sixths of a turn times chroma: the higher of
    # green and blue rises, red falls, the lower rises. As a sum it needs no branches.
    distance = higher.add_(lower).sub_(red).add_(top).sub_(bottom, alpha=2)
    hue = distance.div_(chroma.clamp(min=torch.finfo(images.dtype).tiny)).copysign_(green - blue)
    centres = torch.arange(0, 6, 2, device=images.device, dtype=images.dtype)[:, None, None]
    away = hue.mul_(1 / 6) + (_each(turns) + (2 - centres / 6))
    # Each channel is full within a sixth of a turn of its centre, and falls to its least at two.
    rise = away.frac_().sub_(0.5).abs_().clamp_(1 / 6, 2 / 6)
    return rise.mul_(chroma * 6).add_(bottom.sub_(chroma))


def blur_radius(size: int) -> int:
    """The kernel spans about a tenth of the image."""
    return min(max(1, size // 20), _LARGEST_RADIUS, size - 1)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian blur with reflected edges. Of `(N,)` sigmas, 0 leaves an image as it is."""
    radius = blur_radius(images.shape[-1])
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    taps = (-0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]) ** 2).softmax(1)
    # Denormal numbers are slow on CPUs.
    taps = taps * (taps > 1e-12)
    images = F.pad(images, (radius,) * 4, mode="reflect")
    for dim in (2, 3):
        length = images.shape[dim] - 2 * radius
        total = images.narrow(dim, 0, length) * _each(taps[:, 0])
        for tap in range(1, 2 * radius + 1):
            total.addcmul_(images.narrow(dim, tap, length), _each(taps[:, tap]))
        images = total
    return images


def solarize(images: Tensor, chosen: Tensor) -> Tensor:
    """Invert the bright half of the images for which `(N,)` `chosen` is 1."""
    return torch.minimum(images, 2 - _each(chosen) - images)


def make_grey(images: Tensor, chosen: Tensor) -> Tensor:
    return images.lerp_(luma(images), _each(chosen))


def to_unit_range(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """`(N, H, W, 3)` uint8 to `(N, 3, H, W)` in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous().to(dtype).div_(255)


class Normalise:
    def __init__(
        self, mean: Sequence[float], std: Sequence[float], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.mean = torch.tensor(mean, dtype=dtype).view(3, 1, 1).to(device)
        self.std = torch.tensor(std, dtype=dtype).view(3, 1, 1).to(device)

    def in_place(self, images: Tensor) -> Tensor:
        return images.sub_(self.mean).div_(self.std)

    def __call__(self, pixels: Tensor) -> Tensor:
        """`(N, H, W, 3)` uint8 to normalised `(N, 3, H, W)`, channels last."""
        images = self.in_place(to_unit_range(pixels, self.dtype))
        return images.contiguous(memory_format=torch.channels_last)


class Augment:
    """All that happens to a batch of crops on the device."""

    def __init__(self, views: Views, normalise: Normalise) -> None:
        self.normalise = normalise
        self.blends = any(views.jitter[:3]) and views.jitter_probability > 0
        self.operations: list[tuple[int, Callable[[Tensor, Tensor], Tensor]]] = [
            (column, operation)
            for column, operation, used in (
                (HUE, shift_hue, views.jitter[3] and views.jitter_probability),
                (GREY, make_grey, views.grey),
                (SIGMA, blur, any(views.blur)),
                (SOLARIZE, solarize, any(views.solarize)),
            )
            if used
        ]

    def colours(self, pixels: Tensor, parameters: Tensor, *, may_read: bool = False) -> Tensor:
        """`(N, H, W, 3)` uint8 to `(N, 3, H, W)` in [0, 1].

        With `may_read`, the parameters are looked at, to skip work that would change nothing.
        """
        images = to_unit_range(pixels, self.normalise.dtype)
        if self.blends and not (may_read and bool((parameters[:, :HUE:3] == 1).all())):
            for weights in parameters[:, :HUE].split(3, dim=1):
                images = blend(images, weights)
        for column, operation in self.operations:
            values = parameters[:, column]
            if not may_read or bool(values.all()):
                images = operation(images, values)
            elif len(chosen := values.nonzero()[:, 0]):
                changed = operation(images.index_select(0, chosen), values[chosen])
                images.index_copy_(0, chosen, changed)
        return images

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """`(N, H, W, 3)` uint8 to normalised `(N, 3, H, W)`, channels last."""
        if pixels.device.type != "cpu" or torch.compiler.is_compiling():
            images = self.normalise.in_place(self.colours(pixels, parameters))
            return images.contiguous(memory_format=torch.channels_last)
        output = torch.empty_like(pixels, dtype=self.normalise.dtype).permute(0, 3, 1, 2)
        count = max(1, _CPU_PIECE * torch.get_num_threads() // pixels[0].numel())
        for piece in zip(
            pixels.split(count), parameters.split(count), output.split(count), strict=True
        ):
            piece[2].copy_(self.normalise.in_place(self.colours(*piece[:2], may_read=True)))
        return output
