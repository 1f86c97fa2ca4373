"""`embed`: each image's features to a folder of Parquet files."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Eval
from dist_ssl.evaluation.each_sample import Output, write_each_sample
from dist_ssl.evaluation.embedding_folder import as_lists
from dist_ssl.evaluation.feature_maps import FeatureMaps
from dist_ssl.evaluation.features import Block, Extractor
from dist_ssl.models.tokens import with_patches

_BYTES_OF_A_PART = 2**28


class Embeddings(Output):
    """The `features` of its blocks hold the values of each of its columns in turn."""

    command, contents, activity = "embed", "embeddings", "Embedding"

    def prepare(self) -> pa.Schema:
        config = self.extractor.config
        self._shapes: dict[str, tuple[int, ...]] = {"embedding": (self.extractor.width,)}
        if config.eval.patches:
            self._shapes["patches"] = self.extractor.patch_shape
            self.extractor = _giving_patches(self.extractor)
        self._maps = FeatureMaps(self.dataset, config) if config.eval.maps else None
        return pa.schema(
            {name: as_lists(np.empty((0, *shape))).type for name, shape in self._shapes.items()}
        )

    def finish(self) -> None:
        if self._maps:
            self._maps.draw(self.folder)

    def columns(self, block: Block) -> dict[str, Any]:
        parts = block.features.split(list(map(math.prod, self._shapes.values())), dim=1)
        return {
            name: as_lists(values.numpy().reshape(len(values), *shape))
            for (name, shape), values in zip(self._shapes.items(), parts, strict=True)
        }


class _FollowedByPatches(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        pooled, patches = with_patches(self.backbone, images)
        return torch.cat([pooled, patches.flatten(1)], dim=1)


def _giving_patches(extractor: Extractor) -> Extractor:
    config = extractor.config
    if (rows := config.eval.part_size) == Eval().part_size:
        rows = min(rows, max(1, _BYTES_OF_A_PART // (4 * math.prod(extractor.patch_shape))))
    backbone = _FollowedByPatches(extractor.backbone)
    return replace(extractor, backbone=backbone, config=config.replacing("eval", part_size=rows))


embed = partial(write_each_sample, Embeddings)
