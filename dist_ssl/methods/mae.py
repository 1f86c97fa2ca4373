"""Masked autoencoders (He et al., 2022): paint the hidden patches from the few that are shown."""

import math
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import Count, Share, Width
from dist_ssl.config.methods import MethodSettings
from dist_ssl.errors import UserError
from dist_ssl.losses.rows import widen
from dist_ssl.methods.base import Chunk, Clock, Encoded, Method, Networks
from dist_ssl.models.tokens import Features, token_reader

_HEAD_WIDTH = 32
_EPSILON = 1e-6


def patch_targets(images: Tensor, patch: tuple[int, int]) -> Tensor:
    """`(N, C, H, W)` to `(N, patches, pixels * C)`, row by row, each patch standardised."""
    grid = widen(images).unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    values = grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
    centred = values - values.mean(2, keepdim=True)
    variance = centred.square().sum(2, keepdim=True) / (values.shape[2] - 1)
    return centred * (variance + _EPSILON).rsqrt()


def fixed_positions(rows: int, columns: int, like: Tensor) -> Tensor:
    """`(rows * columns, C)`: sines and cosines of the column, then those of the row."""
    count = partial(torch.arange, dtype=like.dtype, device=like.device)
    quarter = like.shape[-1] // 4
    row, column = torch.meshgrid(count(rows), count(columns), indexing="ij")
    angles = [
        places.reshape(-1, 1) * 10000 ** (-count(quarter) / quarter) for places in (column, row)
    ]
    return torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)


class MAE(Method):
    takes_one_view = True

    class Settings(MethodSettings):
        views: ClassVar = {
            "main_crops": 1,
            "min_scale": 0.2,
            "jitter_probability": 0.0,
            "grey": 0.0,
            "blur": (0.0, 0.0),
        }

        out_dim: Annotated[Width, Field(multiple_of=4)] = 512
        decoder_depth: Annotated[Count, Field(le=64)] = 8
        """Blocks of the decoder. It is `out_dim` wide, and its MLPs are `hidden_dim` wide."""
        hidden_share: Annotated[Share, Field(gt=0, lt=1)] = 0.75
        """Of each image's patches: those that the backbone is not given."""

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.settings = self.Settings(**settings)
        norm: Any = partial(nn.LayerNorm, eps=_EPSILON)
        width = self.settings.out_dim
        heads = width // math.gcd(width, _HEAD_WIDTH)
        # timm rounds the product of width and ratio down.
        ratio = (self.settings.hidden_dim + 0.5) / width
        block = partial(Block, width, heads, ratio, qkv_bias=True, norm_layer=norm)
        self.embedding = nn.Linear(feature_dim, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.decoder = nn.Sequential(*(block() for _ in range(self.settings.decoder_depth)))
        self.norm = norm(width)

    def suit(self, backbone: Any, channels: int, sizes: list[int]) -> None:
        token_reader(backbone, hides_patches=True)
        self.patch = height, width = backbone.patch_embed.patch_size
        for size in sizes:
            patches = (size // height) * (size // width)
            if size % height or size % width or not 0 < self._shown(patches) < patches:
                raise UserError(
                    f"mae needs views of whole patches, some to show and some to hide. {size} px "
                    f"hold {size * size / (height * width):g} of {height} px. Change views.size, "
                    "views.start_size or method.hidden_share."
                )
        self.painter = nn.Linear(self.settings.out_dim, height * width * channels)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        crops = chunk.main
        patches = math.prod(self._grid(crops.images))
        # The sort is stable, since draws can tie.
        order = crops.uniform(patches).argsort(dim=1, stable=True)
        features = networks.student(crops, keep=order[:, : self._shown(patches)])
        return Encoded([features.pooled], losses=[self._errors(features, order, crops.images)])

    @fused
    def _errors(self, features: Features, order: Tensor, images: Tensor) -> Tensor:
        """`(N,)` mean squared errors. `order` is `(N, patches)`: the shown places, then the rest.

        Attention knows no order, so the tokens stay in this one, and the positions follow them.
        """
        assert features.tokens is not None
        hidden = order[:, features.tokens.shape[1] :]
        seen = self.embedding(torch.cat([features.pooled[:, None], features.tokens], 1))
        tokens = torch.cat([seen, self.mask_token.expand(*hidden.shape, -1)], 1)
        positions = fixed_positions(*self._grid(images), self.mask_token)[order]
        tokens = self.decoder(tokens + nn.functional.pad(positions, (0, 0, 1, 0)))
        painted = self.painter(self.norm(tokens[:, seen.shape[1] :]))
        targets = patch_targets(images, self.patch).take_along_dim(hidden[..., None], 1)
        return (painted - targets).square().mean((1, 2))

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self.patch[0], images.shape[3] // self.patch[1]

    def _shown(self, patches: int) -> int:
        return int(patches * (1 - self.settings.hidden_share))

    def levels(self, batch_size: int) -> tuple[float, float]:
        """To paint each patch with its mean gives at most 1."""
        return 0.0, 1.0
