"""Fine-tuning on masks, which give each pixel a class."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from dist_ssl.config.fields import Width
from dist_ssl.config.mask_classes import UNLABELLED
from dist_ssl.methods.base import Chunk, Clock, Encoded, Networks
from dist_ssl.methods.supervised import Supervised
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.modes import evaluating
from dist_ssl.models.task_heads import Classes, HeadSpec
from dist_ssl.models.tokens import as_grid, patch_grid

_PIXELS_TO_A_LOGIT = 4


class Segment(Supervised):
    takes_masks = True

    class Settings(Supervised.Settings):
        hidden_dim: Width | None = 256

    def suit_classes(self, classes: Classes, backbone: nn.Module, spec: BackboneSpec) -> None:
        with evaluating(backbone):
            grid = patch_grid(backbone, torch.zeros(2, spec.pixels.channels, spec.size, spec.size))
        _, side, _, width = grid.shape
        upscale = math.ceil(spec.size / side / _PIXELS_TO_A_LOGIT)
        self.add_head(HeadSpec(classes, width, self.settings.hidden_dim, upscale))

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        assert chunk.masks is not None and chunk.labelled is not None
        pooled, tokens = networks.student(chunk.main, tokens=True)
        assert tokens is not None
        logits = F.interpolate(self.head(as_grid(tokens)), chunk.masks.shape[1:], mode="bilinear")
        targets = chunk.masks.long().masked_fill(chunk.masks == UNLABELLED, -1)
        return self.scored(pooled, logits, targets, chunk.labelled)
