"""One chunk's way from uint8 on the host, through augmentation, to features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.loading.loader import Batch
from dist_ssl.models.stochastic_depth import Pass
from dist_ssl.randomness import Purpose, mix, uniforms
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.state import State
from dist_ssl.views.colour import PARAMETERS, Augment, Normalise, draw_parameters


class ViewInput(NamedTuple):
    """One view of this rank's part of one chunk."""

    images: Tensor  # (N, 3, S, S), normalised
    depth_draws: Tensor | None
    # For dropout and the like, so that a second pass draws what the first did.
    seed: int
    # This rank has no image here. It runs a placeholder, to take part in the collectives.
    idle: bool


class Inputs:
    def __init__(self, state: State, chunks: Chunks, hardware: Hardware) -> None:
        self.views, self.chunks, self.hardware = state.config.views, chunks, hardware
        self.depth_draws = state.network.depth_draws
        normalise = Normalise(state.spec.mean, state.spec.std, hardware.device, hardware.dtype)
        self.augment = Augment(self.views, normalise)
        self._augment: Callable[[Tensor, Tensor], Tensor] = self.augment

    def compile_parts(self, **options: Any) -> None:
        self._augment = torch.compile(self.augment.__call__, **options)

    def of_chunk(self, batch: Batch, chunk: int, step: int) -> list[ViewInput]:
        return [self._view(batch, view, chunk, step) for view in range(len(batch.pixels))]

    def _view(self, batch: Batch, view: int, chunk: int, step: int) -> ViewInput:
        rows = self.chunks.slices[view][chunk]
        idle = rows.start == rows.stop
        rows = slice(0, 1) if idle else rows
        seeds = batch.plan.seeds[self.chunks.places[view][rows], view]
        draws = [
            draw_parameters(self.views, view, seeds),
            uniforms(seeds, Purpose.DEPTH, self.depth_draws),
        ]
        numbers = self.hardware.upload(torch.from_numpy(np.hstack(draws)).to(self.hardware.dtype))
        with torch.no_grad():
            images = self._augment(
                self.hardware.upload(batch.pixels[view][rows]), numbers[:, :PARAMETERS]
            )
        depth_draws = numbers[:, PARAMETERS:] if self.depth_draws else None
        return ViewInput(images, depth_draws, int(mix(seeds[0], Purpose.PASS, step)[0]), idle)


class Encoder(nn.Module):
    """Runs a backbone on each view in turn, all inside one forward pass as DDP sees it."""

    def __init__(self, backbone: nn.Module, current: Pass, hardware: Hardware) -> None:
        super().__init__()
        self.backbone, self.current, self.hardware = backbone, current, hardware
        self._batch_norms = [it for it in backbone.modules() if isinstance(it, _BatchNorm)]
        # Held beside the module, so that evaluation runs it uncompiled at any batch size.
        self._run: Callable[[Tensor], Tensor] = lambda images: backbone(images)

    def compile_parts(self, **options: Any) -> None:
        self._run = torch.compile(self._run, **options)

    def set_mode(self, frozen: bool, fixed_statistics: bool) -> None:
        """Called at every step, since evaluation switches modes too."""
        if self.backbone.training == frozen:
            self.backbone.train(not frozen)
        for norm in self._batch_norms if fixed_statistics else ():
            norm.training = False

    def forward(self, views: list[ViewInput]) -> list[Tensor]:
        """`(N, D)` features for each view."""
        features = []
        for view in views:
            self.current.idle, self.current.depth_draws = view.idle, view.depth_draws
            self.hardware.seed(view.seed)
            with self.hardware.autocast():
                output = self._run(view.images)
            features.append(output[:0] if view.idle else output)
        return features
