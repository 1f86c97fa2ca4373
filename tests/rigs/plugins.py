"""Backbones and methods that tests name as `tests.rigs.plugins:Class`."""

import os
import time
from pathlib import Path

import torch
from torch import nn

from dist_ssl.methods.simclr import SimCLR


class Small(nn.Sequential):
    """Its troubles are set through the environment, which a resume may change."""

    def __init__(self, width=8, dropout=0.0):
        super().__init__(
            nn.Conv2d(3, width, 3, 2, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.AdaptiveAvgPool2d(1),
        )

    def forward(self, images):
        if self.training:
            if len(images) > int(os.environ.get("FITS", len(images))):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if (slow := Path(os.environ.get("SLOW_WHILE", "/nowhere"))).exists():
                slow.with_suffix(".seen").touch()
                time.sleep(1)
        features = super().forward(images)
        return features.view(features.size(0), -1)


class Troubled(SimCLR):
    def __init__(self, feature_dim, hidden_dim, out_dim):
        sizes = {"hidden_dim": hidden_dim, "out_dim": out_dim}
        super().__init__(feature_dim, SimCLR.Settings(name="simclr", temperature=0.2, **sizes))

    def forward(self, views, teacher_views, clock):
        if os.environ.get("COLLAPSE"):
            views = [view * 0 + 1 for view in views]
        loss, projections = super().forward(views, teacher_views, clock)
        last_rank = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
        if str(clock.step + 1) == os.environ.get("NAN_AT") and last_rank:
            loss = loss * torch.nan
        return loss, projections
