"""`locked_pass: once`: a locked tower sees each sample before the first step, and never again."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.loader import Batch
from dist_ssl.data.loading.stored_features import (
    NO_STORES,
    StoredCaptions,
    StoredFeatures,
    Stores,
    data_key,
    stored_type,
)
from dist_ssl.data.views.geometry import NoViews
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.trained.text import TextEncoder
from dist_ssl.files import digest_of
from dist_ssl.job.storing import fill, parts_of
from dist_ssl.models.modes import evaluating
from dist_ssl.models.text import digest_of_tensors
from dist_ssl.runs.folder import TEACHER_FEATURES
from dist_ssl.runs.workplace import Workplace
from dist_ssl.training.step import Step


def run_locked_towers(step: Step, dataset: Dataset, run: Workplace, world: World) -> Stores:
    """A collective."""
    state, hardware, network = step.state, step.hardware, step.state.network
    text, spec = network.text, network.text_spec
    if not (text and spec and (network.needs.stored_images or network.needs.stored_captions)):
        return NO_STORES
    if state.step >= step.schedule.last_step:
        return NO_STORES
    config = state.config.replacing("eval", fit=spec.fit)
    reader = Extractor(network.backbone, state.spec, config, world, hardware)
    key = world.on_first(lambda: _key(step, dataset))
    place, dtype = (
        (run.root / TEACHER_FEATURES, key, parts_of(dataset)),
        stored_type(hardware.precision),
    )

    def store_all(store: StoredFeatures, rows_of: Callable[[Batch], Any], tower: str) -> None:
        def work(own: list[range]) -> Generator[Any, None, None]:
            with closing(reader.batches(dataset, own, f"The {tower}", describe=False)) as batches:
                for batch in batches:
                    try:
                        yield rows_of(batch)
                    except UserError as fault:
                        world.faults.append(fault)

        fill(store, work, tower, run, world)

    stores = NO_STORES
    if network.needs.stored_images:
        images = StoredFeatures(*place, network.width, dtype)
        with evaluating(network.backbone):
            store_all(images, partial(_image_rows, reader), "locked image tower")
        stores = stores._replace(images=images.rows)
    if network.needs.stored_captions:
        captions, encoder = (
            StoredCaptions(*place, text.width, dtype),
            TextEncoder(text, spec, hardware),
        )
        reader.cutter = NoViews()  # type: ignore[assignment]
        store_all(captions, partial(_caption_rows, encoder), "locked text tower")
        stores = stores._replace(captions=captions.caption_rows)
    return stores


def _key(step: Step, dataset: Dataset) -> str:
    state, network = step.state, step.state.network
    assert network.text is not None and network.text_spec
    locked = [network.backbone] if network.needs.stored_images else []
    locked += [network.text] if network.needs.stored_captions else []
    spec = replace(state.spec, pixels=replace(state.spec.pixels, example=""))
    meta = [spec.saved(), network.text_spec.saved(), step.hardware.precision]
    weights = digest_of_tensors(nn.ModuleList(locked).state_dict(), meta)
    return digest_of([weights, data_key(dataset), state.config.data.text_field])


def _image_rows(extractor: Extractor, batch: Batch) -> bytes:
    """Zeros for a bad image."""
    is_bad = np.array([meta.fault is not None for meta in batch.metadata])
    batch.pixels[0][is_bad] = 0
    rows = extractor.encode(batch.pixels[0]).numpy()
    rows[is_bad] = 0
    return rows.tobytes()


def _caption_rows(encoder: TextEncoder, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """A bad sample has one row, which no step asks for."""
    of_each = [meta.captions or ("",) for meta in batch.metadata]
    rows = encoder.encode([caption for captions in of_each for caption in captions])
    return np.array(list(map(len, of_each))), rows.numpy()
