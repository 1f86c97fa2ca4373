"""A batch's way from pixels on the host to augmented chunks on the device."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dist_ssl.compiling import fused
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.normalising import Rows
from dist_ssl.loading.labels import class_of
from dist_ssl.loading.loader import Batch
from dist_ssl.methods.base import Chunk
from dist_ssl.models.adapter import Crops
from dist_ssl.models.tokens import Features
from dist_ssl.randomness import Purpose, mix, uniforms
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.frozen_teacher import resized
from dist_ssl.training.state import State
from dist_ssl.views.colour import Augment, Normalise, draw_parameters, parameter_count


class Inputs:
    def __init__(self, state: State, chunks: Chunks, hardware: Hardware) -> None:
        self.views = views = state.config.views
        self.chunks, self.hardware = chunks, hardware
        self.depth_draws = state.network.adapted.student.depth_draws
        self._takes_labels = state.network.method.takes_labels
        self._teacher, spec = state.network.frozen_teacher, state.spec
        self.format, self._parameters = spec.pixels, parameter_count(spec.pixels)
        normalise = Normalise(spec.mean, spec.std, hardware.device, hardware.dtype, spec.pixels)
        self.augment = Augment(views, normalise)
        # (chunks, views, length): each row's place among the draws of all views, and its presence.
        firsts = np.arange(len(views.sizes))[:, None, None] * chunks.rows.shape[1]
        self._places, self._present = (
            torch.from_numpy(it.swapaxes(0, 1).copy()).to(hardware.device)
            for it in (chunks.places + firsts, chunks.present)
        )

    def of(self, batch: Batch, step: int, side: int) -> Callable[[int], Chunk]:
        """Send the batch's draws to the device. The result sends and augments one chunk.

        `side` is that of the student's main views. A frozen teacher may have them cut larger.
        """
        floats, wholes = map(self.hardware.upload, self._draws(batch))
        sizes = [it.shape[1] for it in batch.pixels]
        by_size = [list(alike) for _, alike in groupby(range(len(sizes)), sizes.__getitem__)]

        def crops(views: list[int], number: int) -> Crops:
            part, chunks = slice(views[0], views[-1] + 1), self.chunks
            places = self._places[number, part].flatten()
            own = floats[places]
            with torch.no_grad():
                pixels = [self._pixels(batch.pixels[it], chunks.places[it, number]) for it in views]
                images = _augmented(self.augment, pixels, own[:, : self._parameters])
            present = self._present[number, part] if chunks.has_padding else None
            rows = Rows(len(views), present, tuple(chunks.counts[part, number].tolist()))
            first_seeds = batch.plan.seeds[chunks.places[part, number, 0], views]
            seeds = tuple(mix(first_seeds, Purpose.PASS, step).tolist())
            samples, labels, classes, keys = wholes[:, places]
            depth_draws = own[:, self._parameters :]
            return Crops(images, samples, labels, classes, keys, depth_draws, rows, seeds)

        def chunk(number: int) -> Chunk:
            if self._teacher is None:
                return Chunk([crops(views, number) for views in by_size])
            view = crops([0], number)
            if self._teacher.sees_each_view:
                targets = self._teacher.of_views(view.images)
            else:
                assert batch.stored is not None
                rows = torch.from_numpy(batch.stored[self.chunks.places[0, number]])
                targets = Features(self.hardware.upload(rows))
            return Chunk([replace(view, images=resized(view.images, side))], targets)

        return chunk

    def _draws(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """`(views * share, n)` for colour and depth; `(4, views * share)` whole numbers."""
        seeds = batch.plan.seeds.T
        colours = np.vstack(
            [draw_parameters(self.views, *view, self.format) for view in enumerate(seeds)]
        )
        floats = np.hstack([colours, uniforms(seeds.ravel(), Purpose.DEPTH, self.depth_draws)])
        labels = [-1 if it.label is None else it.label for it in batch.abouts]
        classes = list(map(class_of, batch.abouts)) if self._takes_labels else labels
        keys = (mix(seeds.ravel(), Purpose.LAYERS) >> np.uint64(32)).astype(np.int64)
        wholes = np.vstack([np.tile([batch.indices, labels, classes], len(seeds)), keys])
        return torch.from_numpy(floats).to(self.hardware.dtype), torch.from_numpy(wholes)

    def _pixels(self, pixels: Tensor, places: np.ndarray) -> Tensor:
        if not self.chunks.is_whole_share:
            staged = self.hardware.host_pixels((len(places), *pixels.shape[1:]))
            pixels = torch.index_select(pixels, 0, torch.from_numpy(places), out=staged)
        return self.hardware.upload(pixels)


@fused
def _augmented(augment: Augment, pixels: list[Tensor], parameters: Tensor) -> Tensor:
    return augment(torch.cat(pixels), parameters)
