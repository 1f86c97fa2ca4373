"""What a ViT's grid of patches means for the sizes of image that it takes."""

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Views
from dist_ssl.errors import UserError
from dist_ssl.models.backbones import BackboneSpec, SizeError, build_backbone


def outline(spec: BackboneSpec) -> nn.Module | None:
    """A timm model without its weights. What goes wrong here is named when it is really built."""
    if spec.name.startswith("timm/"):
        with suppress(UserError), torch.device("meta"):
            return build_backbone(spec)
    return None


def check_patches(backbone: nn.Module | None, name: str, views: Views) -> None:
    patch = _size_step(backbone)
    start = views.start_size or views.size
    for key, size in (("size", views.size), ("small_size", views.sizes[-1]), ("start_size", start)):
        if size % patch:
            below = size - size % patch
            nearest = " or ".join(str(side) for side in (below, below + patch) if side)
            raise SizeError(
                f"{name} cuts images into patches of {patch} px, and would ignore part of each "
                f"{size} px view.",
                f"Set {{}} to {nearest}.",
                f"views.{key}",
            )


def at_any_size(spec: BackboneSpec) -> BackboneSpec:
    """For a ViT that can resample its positions, and pad an image to whole patches."""
    # One that was trained to drop the last pixels must go on dropping them.
    if spec.size % _size_step(outline(spec)):
        return spec
    free = replace(spec, args=spec.args | {"dynamic_img_size": True, "dynamic_img_pad": True})
    return free if getattr(outline(free), "dynamic_img_size", False) else spec


def resampled(positions: Tensor, vit: nn.Module, *, antialias: bool = True) -> Tensor:
    """`(1, tokens, D)` for a square grid, to the grid of `vit`. Anything else stays as it is."""
    own, grid = vit.pos_embed, getattr(getattr(vit, "patch_embed", None), "grid_size", None)
    if not (grid and isinstance(own, Tensor) and own.dim() == positions.dim() == 3):
        return positions
    extra = own.shape[1] - math.prod(grid)
    patches = positions.shape[1] - extra
    if extra < 0 or patches < 1 or math.isqrt(patches) ** 2 != patches:
        return positions
    from timm.layers import resample_abs_pos_embed

    return resample_abs_pos_embed(
        positions, list(grid), num_prefix_tokens=extra, antialias=antialias
    )


def _size_step(backbone: nn.Module | None) -> int:
    """A ViT drops the pixels past its last whole patch. 1 for a backbone that drops none."""
    for layer in backbone.modules() if backbone is not None else ():
        if type(layer).__name__ != "PatchEmbed" or getattr(layer, "dynamic_img_pad", False):
            continue
        convolution = getattr(layer, "proj", None)
        if isinstance(convolution, nn.Conv2d) and convolution.stride == convolution.kernel_size:
            return math.lcm(*convolution.kernel_size)
        break
    return 1
