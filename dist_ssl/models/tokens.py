"""A backbone's features for each patch or place, beside its pooled ones."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.errors import UserError
from dist_ssl.models.modes import evaluating


class Features(NamedTuple):
    pooled: Tensor  # (N, D)
    tokens: Tensor | None = None  # (N, places, D'), row by row, without class or register tokens


class Mask(NamedTuple):
    """Patches whose embedding is replaced, before positions are added."""

    where: Tensor  # (N, patches) bool
    token: Tensor  # (D,)


# Takes the backbone, its images, the `(N, K)` numbers of the only patches to keep, and a mask.
FeatureFunction = Callable[[Any, Tensor, Tensor | None, Mask | None], Features]


def is_plain_vit(module: nn.Module) -> bool:
    """timm's ViT, or its EVA, which is also its DINOv3."""
    return _family(module) in ("VisionTransformer", "Eva")


def _family(module: nn.Module) -> str:
    # By name, so that a backbone which is not timm's does not import it.
    owner = getattr(getattr(module, "forward_features", None), "__qualname__", "")
    return owner.removesuffix(".forward_features")


def patch_side(module: nn.Module) -> int | None:
    """The least side of a square that holds whole patches; None if the backbone has none."""
    patch = getattr(getattr(module, "patch_embed", None), "patch_size", None)
    return math.lcm(*patch) if isinstance(patch, tuple) else None


def token_reader(module: nn.Module, *, hides_patches: bool) -> FeatureFunction:
    if _family(module) == "VisionTransformer":
        return _of_vit
    if _family(module) == "Eva" and hides_patches:
        if module.patch_drop is not None:
            raise UserError("Patches are hidden already. Set model.args.patch_drop_rate=0.")
        return _of_eva
    if hides_patches:
        raise UserError("This method hides patches, so model.backbone must be a plain timm ViT.")
    if hasattr(module, "forward_head"):
        return _of_timm_model
    is_chain = isinstance(module, nn.Sequential) or type(module).__module__.endswith(
        "models.resnet"
    )
    if is_chain and any(isinstance(child, nn.AdaptiveAvgPool2d) for child in module.children()):
        return _of_chain
    raise UserError(
        "This needs features for each patch. Give model.backbone the methods "
        "forward_features and forward_head, as timm's models have."
    )


def with_patches(backbone: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """`(N, C, S, S)` to `(N, D)` features, and the `(N, side, side, D')` grid of patch features.

    A two-tower model's patches are those of its image tower, before the projection.
    """
    tower, projection = _tower_and_projection(backbone)
    pooled, tokens = token_reader(tower, hides_patches=False)(tower, images, None, None)
    assert tokens is not None
    return projection(pooled), as_grid(tokens)


def has_patches(backbone: nn.Module) -> bool:
    try:
        token_reader(_tower_and_projection(backbone)[0], hides_patches=False)
    except UserError:
        return False
    return True


def _tower_and_projection(backbone: nn.Module) -> list[nn.Module]:
    is_projected = [name for name, _ in backbone.named_children()] == ["tower", "projection"]
    return list(backbone.children()) if is_projected else [backbone, nn.Identity()]


def patch_grid(backbone: nn.Module, images: Tensor) -> Tensor:
    return with_patches(backbone, images)[1]


def as_grid(tokens: Tensor) -> Tensor:
    """`(N, P, D)` of square images to `(N, side, side, D)`."""
    side = math.isqrt(tokens.shape[1])
    if side**2 != tokens.shape[1]:
        raise UserError(f"The backbone gives {tokens.shape[1]} patches, which are no square grid.")
    return tokens.unflatten(1, (side, side))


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
    tokens = vit._pos_embed(_embedded(vit, images, mask))
    tokens = vit.patch_drop(tokens) if keep is None else _kept(vit, tokens, keep)
    return _with_head(vit, vit.norm(vit.blocks(vit.norm_pre(tokens))))


def _of_eva(eva: Any, images: Tensor, keep: Tensor | None, mask: Mask | None) -> Features:
    """Each block turns queries and keys by their patches' places, so `rotations` follow `keep`."""
    tokens, rotations = eva._pos_embed(_embedded(eva, images, mask))
    # Mixed rotations are (blocks, heads, patches, C), and the others (patches, C).
    is_mixed = rotations is not None and getattr(eva, "rope_mixed", False)
    if keep is not None:
        tokens = _kept(eva, tokens, keep)
        if is_mixed:
            rotations = rotations[:, :, keep].transpose(1, 2)
        elif rotations is not None:
            rotations = rotations[keep][:, None]
    tokens = eva.norm_pre(tokens)
    for number, block in enumerate(eva.blocks):
        tokens = block(tokens, rope=rotations[number] if is_mixed else rotations)
    return _with_head(eva, eva.norm(tokens))


def _embedded(vit: Any, images: Tensor, mask: Mask | None) -> Tensor:
    patches = vit.patch_embed(images)
    if mask is None:
        return patches
    where = mask.where.view(*patches.shape[:-1], 1)
    return torch.where(where, mask.token.to(patches.dtype), patches)


def _kept(vit: Any, tokens: Tensor, keep: Tensor) -> Tensor:
    prefix, patches = tokens[:, : vit.num_prefix_tokens], tokens[:, vit.num_prefix_tokens :]
    return torch.cat([prefix, patches.take_along_dim(keep[..., None], dim=1)], dim=1)


def patches_overlap(vit: Any, channels: int, size: int) -> bool:
    """Whether the embedding of a patch depends on pixels outside it. For a ViT on the CPU."""
    images = torch.linspace(-1, 1, channels * size**2).view(1, channels, size, size)
    images.requires_grad_()
    with evaluating(vit), torch.enable_grad():
        patches = vit.patch_embed(images).flatten(0, -2)
        # Weighted, since the plain sum of a normalised embedding is a constant.
        first = patches[0] @ torch.linspace(0, 1, patches.shape[1])
        (slopes,) = torch.autograd.grad(first, images)
    return int(slopes.any(1).sum()) > size**2 // len(patches)


def _of_chain(module: nn.Module, maps: Tensor, *_: Any) -> Features:
    """For a network that runs its children in turn, and averages over the map near its end."""
    tokens = None
    for child in module.children():
        if isinstance(child, nn.AdaptiveAvgPool2d):
            tokens = maps.flatten(2).mT
        maps = child(maps)
    return Features(maps.flatten(1), tokens)
