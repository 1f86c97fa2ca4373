"""A backbone's features for each patch or place, beside its pooled ones."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.errors import UserError


class Features(NamedTuple):
    pooled: Tensor  # (N, D)
    tokens: Tensor | None = None  # (N, places, D'), row by row, without class or register tokens


class Mask(NamedTuple):
    """Patches whose embedding is replaced, before positions are added."""

    where: Tensor  # (N, patches) bool
    token: Tensor  # (D,)


# Takes the backbone, its images, the `(N, K)` numbers of the only patches to keep, and a mask.
Reader = Callable[[Any, Tensor, Tensor | None, Mask | None], Features]


def is_plain_vit(module: nn.Module) -> bool:
    # By name, so that a backbone which is not timm's does not import it.
    owner = getattr(getattr(module, "forward_features", None), "__qualname__", "")
    return owner == "VisionTransformer.forward_features"


def patch_side(module: nn.Module) -> int | None:
    """The least side of a square that holds whole patches; None if the backbone has none."""
    patch = getattr(getattr(module, "patch_embed", None), "patch_size", None)
    return math.lcm(*patch) if isinstance(patch, tuple) else None


def token_reader(module: nn.Module, *, hides_patches: bool) -> Reader:
    if is_plain_vit(module):
        return _of_vit
    if hides_patches:
        raise UserError("This method hides patches, so model.backbone must be a plain timm ViT.")
    if hasattr(module, "forward_head"):
        return _of_timm_model
    is_chain = isinstance(module, nn.Sequential) or type(module).__module__.endswith(
        "models.resnet"
    )
    if is_chain and any(isinstance(it, nn.AdaptiveAvgPool2d) for it in module.children()):
        return _of_chain
    raise UserError(
        "This method needs features for each patch. Give model.backbone the methods "
        "forward_features and forward_head, as timm's models have."
    )


def pooled_only(module: nn.Module, images: Tensor, *_: Any) -> Features:
    return Features(module(images))


def _of_timm_model(module: Any, images: Tensor, *_: Any) -> Features:
    return _with_head(module, module.forward_features(images))


def _with_head(module: Any, maps: Tensor) -> Features:
    if maps.dim() == 3:
        tokens = maps[:, getattr(module, "num_prefix_tokens", 0) :]
    else:
        channels_last = getattr(module, "output_fmt", "") == "NHWC"
        tokens = maps.flatten(1, 2) if channels_last else maps.flatten(2).mT
    return Features(module.forward_head(maps), tokens)


def _of_vit(vit: Any, images: Tensor, keep: Tensor | None, mask: Mask | None) -> Features:
    patches = vit.patch_embed(images)
    if mask is not None:
        where = mask.where.view(*patches.shape[:-1], 1)
        patches = torch.where(where, mask.token.to(patches.dtype), patches)
    tokens = vit._pos_embed(patches)
    if keep is None:
        tokens = vit.patch_drop(tokens)
    else:
        prefix, patches = tokens[:, : vit.num_prefix_tokens], tokens[:, vit.num_prefix_tokens :]
        tokens = torch.cat([prefix, patches.take_along_dim(keep[..., None], dim=1)], dim=1)
    return _with_head(vit, vit.norm(vit.blocks(vit.norm_pre(tokens))))


def _of_chain(module: nn.Module, maps: Tensor, *_: Any) -> Features:
    """For a network that runs its children in turn, and averages over the map near its end."""
    tokens = None
    for child in module.children():
        if isinstance(child, nn.AdaptiveAvgPool2d):
            tokens = maps.flatten(2).mT
        maps = child(maps)
    return Features(maps.flatten(1), tokens)
