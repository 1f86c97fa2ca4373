"""Backbones and methods that tests name as `tests.rigs.plugins:Class`."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, DropPath
from torch import nn
from torch.utils.checkpoint import checkpoint

from dist_ssl import Encoded, Mask, Method, Output, all_gather
from dist_ssl.losses import contrastive_loss
from dist_ssl.methods.simclr import SimCLR


def slow_down(images):
    """Not for the blank images that a launch tries the backbone on."""
    if (slow := Path(os.environ["SLOW_WHILE"])).exists() and images.std((2, 3)).max() > 1e-3:
        slow.with_suffix(".seen").touch()
        time.sleep(1)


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
        if self.training and "SLOW_WHILE" in os.environ:
            slow_down(images)
        if self.training and len(images) > int(os.environ.get("FITS", len(images))):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        features = super().forward(images)
        return features.view(features.size(0), -1)


class Narrow(nn.Sequential):
    """Like `convnet`, with a hundredth of its weights. At 16 px its last maps are tiny too."""

    def __init__(self):
        layers = []
        for inputs, outputs, stride in ((3, 8, 4), (8, 8, 2), (8, 16, 1)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Troubled(SimCLR):
    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__(feature_dim, hidden_dim=hidden_dim, out_dim=out_dim, temperature=0.2)

    def forward(self, views, teacher_views, clock):
        if os.environ.get("COLLAPSE"):
            views = [view * 0 + 1 for view in views]
        loss, projections, _ = super().forward(views, teacher_views, clock)
        if str(clock.step + 1) == os.environ.get("RAISE_AT"):
            raise KeyError("a bug of the user's")
        last_rank = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if str(clock.step + 1) == os.environ.get("NAN_AT") and last_rank:
            loss = loss * torch.nan
        return loss, projections


class Flat(Small):
    """Maps every image to one point."""

    def forward(self, images):
        return super().forward(images) * 0 + 1


class Unnormed(Small):
    def __init__(self):
        super().__init__()
        self[1] = nn.Identity()


class Halved(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).tanh() / 2


class Awkward(nn.Module):
    """All that is hard to spread over ranks, with enough weights for DDP to split its graph."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2), BatchNormAct2d(8), nn.Dropout2d(0.2))
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), norm)
            for norm in (nn.BatchNorm2d(8, momentum=None), Halved(8))
        )
        self.drop_path = DropPath(0.3)
        self.wide = nn.Sequential(nn.Linear(8, 400), nn.Dropout(0.2), nn.Linear(400, 400))
        self.last = nn.Linear(400, 8)

    def forward(self, images):
        maps = self.stem(images)
        maps = maps + sum(self.drop_path(branch(maps)) for branch in self.branches)
        return self.last(F.dropout(self.wide(maps.mean((2, 3))), 0.1, self.training))


class Recomputing(Small):
    """With activation checkpointing, unless told otherwise."""

    def __init__(self, dropout=0.0, recomputes=True):
        super().__init__(dropout=dropout)
        self.recomputes = recomputes

    def forward(self, images):
        if self.recomputes:
            return checkpoint(super().forward, images, use_reentrant=False)
        return super().forward(images)


class FillsIn(Method):
    """Has only a loss for each image, on patch tokens: a hidden patch must give its own colour."""

    takes_labels = True

    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__()
        self.token, self.painter = nn.Parameter(torch.zeros(feature_dim)), nn.Linear(feature_dim, 3)

    def encode(self, networks, chunk, clock):
        crops = chunk.main
        colours = F.avg_pool2d(crops.images, 16).flatten(2).mT
        hidden = crops.uniform(colours.shape[1]) < 0.5
        features = networks.student(crops, mask=Mask(hidden, self.token))
        errors = (self.painter(features.tokens) - colours).square().mean(2)
        losses = (errors * hidden).sum(1) * (1 + crops.labels)
        return Encoded(crops.split(features.pooled), losses=crops.split(losses))


class FillsInAndContrasts(FillsIn):
    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__(feature_dim, hidden_dim, out_dim)
        self.projector = nn.Linear(feature_dim, out_dim)

    def forward(self, views, teacher_views, clock):
        turn = torch.randn(8, 8, generator=clock.generator()).to(views[0])
        projections = self.projector(torch.cat(views)) @ turn
        return Output(contrastive_loss(projections, 0.5, gather=clock.shares), projections)


class Dropping(Method):
    """Dropout in heads, on every shape in which a method meets the views, and metrics."""

    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__()
        self.early = nn.Dropout(0.2)
        self.projector = nn.Sequential(
            nn.Linear(feature_dim, hidden_dim), nn.Dropout(0.3), nn.Linear(hidden_dim, out_dim)
        )

    def encode(self, networks, chunk, clock):
        features = self.early(networks.student(chunk.main).pooled)
        metrics = {"brightness": chunk.main.images.mean((1, 2, 3))}
        return Encoded(chunk.main.split(features), metrics=metrics)

    def forward(self, views, teacher_views, clock):
        apart = torch.cat([self.projector(view) for view in views])
        stacked = self.projector(torch.stack(views)).flatten(0, 1)
        projections = F.dropout(apart + stacked, 0.1)
        loss = contrastive_loss(projections, 0.5, gather=clock.shares)
        return Output(loss, projections, metrics={"twice": 2 * loss, "one": 1.0})


class FillsInOneView(FillsIn):
    takes_one_view = True


class NormsInEncode(FillsIn):
    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__(feature_dim, hidden_dim, out_dim)
        self.painter = nn.Sequential(nn.BatchNorm1d(4), self.painter)


class FollowsNobody(Method):
    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__()
        self.projector = nn.Linear(feature_dim, out_dim)
        self.copy = self.follower_of(self.projector)


class Whitening(Method):
    """As the released docs allow: it asks the ranks for their counts, keeps state in a parameter,
    and cannot take rows that are all alike.
    """

    def __init__(self, feature_dim, hidden_dim, out_dim):
        super().__init__()
        self.projector = nn.Linear(feature_dim, 2)
        self.calls = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, views, teacher_views, clock):
        self.calls += 1
        own = [self.projector(view) for view in views]
        first, second = (all_gather(rows) for rows in own)
        if not first.std(0).min() > 1e-9:
            raise ValueError("the rows are all alike")
        white = torch.linalg.inv(torch.linalg.cholesky(first.T.cov()))
        return Output(((first - second) @ white.T).square().mean(), torch.cat(own))
