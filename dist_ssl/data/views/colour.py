"""Colour, blur and normalisation of a batch on its device, with parameters for each image.

Images are `(N, C, H, W)` floats whose range is mapped to [0, 1]. Shapes never depend on the draws,
so a GPU runs one compiled graph; an image that skips an operation gets parameters that leave it as
it is. Pixels come as `(N, H, W, C)` of the run's type, or as the bytes of that.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Views
from dist_ssl.randomness import Purpose, uniforms

_LUMA = (0.2989, 0.587, 0.114)
_SIGMA = (0.1, 2.0)
_LARGEST_RADIUS = 6  # three times the largest sigma
# Columns of the parameters: three blends of three weights each, then these. Without colour, the
# first two are brightness and contrast, and each channel's gain and offset follow at the end.
HUE, GREY, SIGMA, SOLARIZE, PARAMETERS = 9, 10, 11, 12, 13
# Floats in a piece that stays in a CPU core's cache through all operations.
_CPU_PIECE = 300_000


def parameter_count(pixels: PixelFormat) -> int:
    return PARAMETERS + (0 if pixels.colour else 2 * pixels.channels)


def draw_parameters(
    views: Views, view: int, seeds: np.ndarray, pixels: PixelFormat = PHOTOS
) -> np.ndarray:
    """`(N,)` seeds of one view to `(N, parameter_count)` float64.

    Brightness, contrast and saturation come in a random order. Hue comes last: it commutes with
    them but for clipping and the grey level, and a fixed place lets it run once, not four times.
    """
    draws = uniforms(seeds, Purpose.COLOUR, 12 + parameter_count(pixels) - PARAMETERS)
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
    parameters = np.empty((len(seeds), parameter_count(pixels)))
    parameters[:, :HUE] = np.take_along_axis(blends, order[:, :, None], axis=1).reshape(-1, HUE)
    parameters[:, HUE] = np.where(jittered[:, 0], views.jitter[3] * (2 * draws[:, 7] - 1), 0)
    parameters[:, GREY] = draws[:, 8] < views.grey
    sigma = _SIGMA[0] + (_SIGMA[1] - _SIGMA[0]) * draws[:, 10]
    parameters[:, SIGMA] = np.where(draws[:, 9] < blur, sigma, 0)
    parameters[:, SOLARIZE] = draws[:, 11] < (views.solarize[view] if view < 2 else 0)
    if not pixels.colour:
        gains, offsets = np.hsplit(np.where(jittered, draws[:, 12:] - 0.5, 0), 2)
        parameters[:, :2] = factors[:, :2]
        parameters[:, PARAMETERS:] = np.hstack(
            [np.maximum(1 + views.jitter[2] * gains, 0), views.jitter[3] * offsets]
        )
    return parameters


def _each(values: Tensor) -> Tensor:
    """`(N,)` to `(N, 1, 1, 1)`: one value for each image."""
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


def vary_channels(images: Tensor, parameters: Tensor) -> Tensor:
    """Brightness, contrast, then each channel's gain and offset, unclipped. Overwrites `images`."""
    brightness, contrast = _each(parameters[:, 0]), _each(parameters[:, 1])
    gains, offsets = parameters[:, PARAMETERS:, None, None].chunk(2, dim=1)
    scale = brightness * gains
    shift = images.mean((2, 3), keepdim=True) * (1 - contrast) * scale + offsets
    return images.mul_(scale * contrast).add_(shift)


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
    return torch.minimum(images, (1 / _each(chosen) - images).clamp_(min=0))


def make_grey(images: Tensor, chosen: Tensor) -> Tensor:
    return images.lerp_(luma(images), _each(chosen))


def merge_channels(images: Tensor, chosen: Tensor) -> Tensor:
    return images.lerp_(images.mean(1, keepdim=True), _each(chosen))


def to_unit_range(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """`(N, H, W, 3)` uint8 to `(N, 3, H, W)` in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous().to(dtype).div_(255)


class Normalise:
    """Maps each channel's range to [0, 1], and then takes off its mean and deviation."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        dtype: torch.dtype,
        pixels: PixelFormat = PHOTOS,
    ) -> None:
        self.dtype, self.format, self._stored = dtype, pixels, getattr(torch, pixels.dtype)
        lows, highs = np.array(pixels.ranges).T
        self.mean, self.std, self._low, self._span = (
            torch.tensor(values, dtype=dtype).view(-1, 1, 1).to(device)
            for values in (mean, std, lows, highs - lows)
        )

    def unit(self, pixels: Tensor) -> Tensor:
        """Pixels to new `(N, C, H, W)` images, with the range mapped to [0, 1]."""
        if self.format.photos:
            return to_unit_range(pixels, self.dtype)
        values = pixels.view(self._stored).permute(0, 3, 1, 2)
        images = values.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        # Resizing can overflow beside values at the very end of float32.
        images = images.nan_to_num_() if self._stored.is_floating_point else images
        return images.sub_(self._low).div_(self._span).clamp_(*self.format.limits)

    def in_place(self, images: Tensor) -> Tensor:
        return images.sub_(self.mean).div_(self.std)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Pixels to normalised `(N, C, H, W)`, channels last."""
        return self.in_place(self.unit(pixels)).contiguous(memory_format=torch.channels_last)


class Augment:
    """All that happens to a batch of crops on the device."""

    def __init__(self, views: Views, normalise: Normalise) -> None:
        self.normalise, self.format = normalise, normalise.format
        self.blends = any(views.jitter[:3]) and views.jitter_probability > 0
        self.shifts_hue = views.jitter[3] > 0 and views.jitter_probability > 0
        self.operations: list[tuple[int, Callable[[Tensor, Tensor], Tensor]]] = [
            (column, operation)
            for column, operation, used in (
                (GREY, make_grey if self.format.colour else merge_channels, views.grey),
                (SIGMA, blur, any(views.blur)),
                (SOLARIZE, solarize, any(views.solarize)),
            )
            if used
        ]

    def colours(self, pixels: Tensor, parameters: Tensor, *, may_read: bool = False) -> Tensor:
        """Pixels to `(N, C, H, W)`, not yet normalised.

        With `may_read`, the parameters are looked at, to skip work that would change nothing.
        """
        images = self.normalise.unit(pixels)
        if not self.format.colour:
            images = vary_channels(images, parameters)
        elif self.format.limits == (0, 1):
            images = self._jitter(images, parameters, may_read)
        else:
            # Colour is defined within the range. What lies beyond it is carried past.
            within = images.clamp(0, 1)
            images = images.sub_(within).add_(self._jitter(within, parameters, may_read))
        for column, operation in self.operations:
            images = _apply(operation, images, parameters[:, column], may_read)
        return images

    def _jitter(self, images: Tensor, parameters: Tensor, may_read: bool) -> Tensor:
        if self.blends and not (may_read and bool((parameters[:, :HUE:3] == 1).all())):
            for weights in parameters[:, :HUE].split(3, dim=1):
                images = blend(images, weights)
        if self.shifts_hue:
            images = _apply(shift_hue, images, parameters[:, HUE], may_read)
        return images

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Pixels to normalised `(N, C, H, W)`, channels last."""
        if pixels.device.type != "cpu" or torch.compiler.is_compiling():
            images = self.normalise.in_place(self.colours(pixels, parameters))
            return images.contiguous(memory_format=torch.channels_last)
        shape = (*pixels.shape[:3], self.format.channels)
        output = pixels.new_empty(shape, dtype=self.normalise.dtype).permute(0, 3, 1, 2)
        count = max(1, _CPU_PIECE * torch.get_num_threads() // output[0].numel())
        pieces = zip(pixels.split(count), parameters.split(count), output.split(count), strict=True)
        for piece, own, target in pieces:
            target.copy_(self.normalise.in_place(self.colours(piece, own, may_read=True)))
        return output


def _apply(
    operation: Callable[[Tensor, Tensor], Tensor], images: Tensor, values: Tensor, may_read: bool
) -> Tensor:
    """With `may_read`, only the images whose value is not 0 go through the operation."""
    if not may_read or bool(values.all()):
        return operation(images, values)
    if len(chosen := values.nonzero()[:, 0]):
        images.index_copy_(0, chosen, operation(images.index_select(0, chosen), values[chosen]))
    return images
