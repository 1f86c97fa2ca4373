"""A batch's way from pixels on the host to augmented chunks on the device.

The `stage` methods copy into fixed tensors, and `chunk` reads only those.
"""

from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dist_ssl import compiling
from dist_ssl.config.mask_classes import UNLABELLED
from dist_ssl.data.catalogue.labels import class_number
from dist_ssl.data.loading.labels import class_of
from dist_ssl.data.loading.loader import Batch
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.views.colour import Augment, Normalise, draw_parameters, parameter_count
from dist_ssl.data.views.growth import ViewSizes
from dist_ssl.distributed.collectives import sum_over_ranks
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.normalising import Rows
from dist_ssl.errors import UserError
from dist_ssl.methods.base import Chunk
from dist_ssl.models.adapter import Crops
from dist_ssl.models.text_adapter import Captions
from dist_ssl.models.tokens import Features
from dist_ssl.randomness import Purpose, mix, uniforms
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.frozen_teacher import resized
from dist_ssl.training.replay.fixed import Fixed
from dist_ssl.training.replay.tape import as_one_operation
from dist_ssl.training.state import State


class Inputs:
    def __init__(self, state: State, chunks: Chunks, sizes: ViewSizes, hardware: Hardware) -> None:
        self.views = views = state.config.views
        self.chunks, self.sizes, self.hardware = chunks, sizes, hardware
        self.depth_draws = state.network.adapted.student.depth_draws
        network, spec = state.network, state.spec
        self.needs = network.needs
        self._teacher, self._text = network.frozen_teacher, network.adapted_text
        names = network.classes.names if network.classes else ()
        self._class_places = {class_number(name): place for place, name in enumerate(names)}
        self.format, self._parameters = spec.pixels, parameter_count(spec.pixels)
        normalise = Normalise(spec.mean, spec.std, hardware.device, hardware.dtype, spec.pixels)
        self.augment = Augment(views, normalise)
        self._fixed = Fixed(hardware.device)
        # (chunks, views, length): each row's place among the draws of all views, and its presence.
        firsts = np.arange(len(views.sizes))[:, None, None] * chunks.rows.shape[1]
        self._all_places, self._all_present = (
            torch.from_numpy(table.swapaxes(0, 1).copy()).to(hardware.device)
            for table in (chunks.places + firsts, chunks.present)
        )
        self._number = -1

    def stage(self, batch: Batch, step: int) -> None:
        """The draws and labels of this rank's whole share. A collective, if it needs classes."""
        self._batch, self._step = batch, step
        draws = tuple(map(self.hardware.upload, self._draws(batch)))
        self._floats, self._wholes = self._fixed.keep("draws", draws)
        self._labelled = self._fixed.keep("labelled", self._mean_labelled())
        # Views of one size share a pass.
        sizes = list(zip(self.sizes.at(step), self.sizes.cut_at(step), strict=True))
        self._by_size = [list(alike) for _, alike in groupby(range(len(sizes)), sizes.__getitem__)]

    def stage_chunk(self, number: int) -> None:
        """Its pixels, and which rows of the share it has."""
        if number != self._number:
            own = self._all_places[number], self._all_present[number]
            self._places, self._present = self._fixed.keep("rows", own)
            self._number = number
        self._pixels = [self._staged_pixels(views) for views in self._by_size]
        beside = self._beside_pixels(self.chunks.places[: self.views.main_crops, number])
        uploaded = {name: self.hardware.upload(torch.from_numpy(beside[name])) for name in beside}
        self._beside = self._fixed.keep("beside", uploaded)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many images the staged chunk has for each view."""
        return tuple(self.chunks.counts[:, self._number].tolist())

    def of_share(self) -> Tensor:
        """`(4, B)`: the samples, labels and classes of this rank's share, and a key for each."""
        return self._wholes[:, : self.chunks.rows.shape[1]]

    def chunk(self) -> Chunk:
        """The staged one, augmented."""
        beside, by_size = self._beside, list(map(self._crops, self._by_size, self._pixels))
        main = Chunk(by_size).main
        targets = Features(beside["features"]) if "features" in beside else None
        if self._teacher and self.needs.teacher_views:
            targets = self._teacher.of_views(main.images)
            smaller = resized(by_size[0].images, self.sizes.at(self._step)[0])
            by_size[0] = replace(by_size[0], images=smaller)
        captions = None
        if self._text:
            stored = beside.get("caption features")
            captions = Captions(beside["tokens"], beside["is cut"], main.keys, self._text, stored)
        return Chunk(by_size, targets, captions, beside.get("masks"), self._labelled)

    def _beside_pixels(self, places: np.ndarray) -> dict[str, np.ndarray]:
        """All else that the method needs of the samples at these `(main views, N)` places."""
        batch = self._batch
        of_share = {"features": batch.stored, "caption features": batch.stored_captions}
        if batch.captions:
            of_share |= {"tokens": batch.captions.tokens, "is cut": batch.captions.is_cut}
        beside = {name: rows[places.ravel()] for name, rows in of_share.items() if rows is not None}
        if self.needs.masks:
            beside["masks"] = np.concatenate([batch.masks_at(*view) for view in enumerate(places)])
        return beside

    def _mean_labelled(self) -> Tensor | None:
        """`Chunk.labelled`. It is known before the first pass, so that no chunk runs twice."""
        if not self.needs.classes:
            return None
        if self.needs.masks:
            masks = self._batch.masks_at(0, np.arange(len(self._batch.metadata)))
            own = torch.tensor([np.count_nonzero(masks != UNLABELLED)])
        else:
            own = torch.tensor([sum(class_of(meta) >= 0 for meta in self._batch.metadata)])
        total = sum_over_ranks(self.hardware.upload(own))[0]
        return total.clamp(min=1).to(self.hardware.dtype) / self.chunks.shares.total

    def _crops(self, views: list[int], pixels: Tensor) -> Crops:
        part, chunks = slice(views[0], views[-1] + 1), self.chunks
        places = self._places[part].flatten()
        own = self._floats[places]
        with torch.no_grad():
            images = self._augmented(pixels, own[:, : self._parameters])
        present = self._present[part] if chunks.has_padding else None
        rows = Rows(len(views), present, self.counts[part])
        first_seeds = self._batch.plan.seeds[chunks.places[part, self._number, 0], views]
        seeds = tuple(mix(first_seeds, Purpose.PASS, self._step).tolist())
        samples, labels, classes, keys = self._wholes[:, places]
        depth_draws = own[:, self._parameters :]
        return Crops(images, samples, labels, classes, keys, depth_draws, rows, seeds)

    def _augmented(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        if not self.needs.pixels:
            return pixels
        if pixels.is_cpu and not compiling.is_at_work():
            # There it looks at the parameters, to skip work that would change nothing.
            return as_one_operation(self.augment, pixels, parameters)
        return _augmented(self.augment, pixels, parameters)

    def _draws(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """`(views * share, n)` for colour and depth; `(4, views * share)` whole numbers."""
        seeds = batch.plan.seeds.T
        colours = np.vstack(
            [draw_parameters(self.views, *view, self.format) for view in enumerate(seeds)]
        )
        floats = np.hstack([colours, uniforms(seeds.ravel(), Purpose.DEPTH, self.depth_draws)])
        labels = list(map(self._label, batch.metadata))
        classes = list(map(class_of, batch.metadata)) if self.needs.labels else labels
        keys = (mix(seeds.ravel(), Purpose.LAYERS) >> np.uint64(32)).astype(np.int64)
        wholes = np.vstack([np.tile([batch.indices, labels, classes], len(seeds)), keys])
        floats = floats if self.hardware.precision == "fp64" else floats.astype(np.float32)
        return torch.from_numpy(floats), torch.from_numpy(wholes)

    def _label(self, meta: Metadata) -> int:
        if not (self.needs.labels and self.needs.classes):
            return -1 if meta.label is None else meta.label
        if (number := class_of(meta)) >= 0 and number not in self._class_places:
            raise UserError(
                f"{meta.path or meta.key} has the class {meta.meaning}, which the data did not "
                "have when this run began. Skip its shard again, or choose a new run_dir."
            )
        return self._class_places.get(number, -1)

    def _staged_pixels(self, views: list[int]) -> Tensor:
        """`(V * N, S, S, bytes of a pixel)` uint8. The share's first image stands in as padding."""
        batch, length, upload = self._batch, self.chunks.length, self.hardware.upload
        if not self.needs.pixels:
            return self._fixed.empty(views[0], (length, 0, 0, 0), torch.uint8)
        shape = (len(views) * length, *batch.pixels[views[0]].shape[1:])
        staged = self._fixed.empty(views[0], shape, torch.uint8)
        for view, rows in zip(views, staged.split(length), strict=True):
            count = self.counts[view]
            places = self.chunks.places[view, self._number]
            if count == length:
                rows.copy_(upload(batch.views_at(view, places)))
                continue
            rows[count:].copy_(upload(batch.views_at(view, places[-1:])))
            if count:
                rows[:count].copy_(upload(batch.views_at(view, places[:count])))
        return staged


@compiling.fused
def _augmented(augment: Augment, pixels: Tensor, parameters: Tensor) -> Tensor:
    return augment(pixels, parameters)
