"""What a loader would read, for steps that are run only to be measured."""

import numpy as np
import torch

from dist_ssl.data.loading.loader import Batch, Plan
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.loading.stored_features import Stores, stored_type
from dist_ssl.data.loading.tokens import draw_captions
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.training.network import Network
from dist_ssl.training.state import State


def made_up_stores(network: Network, hardware: Hardware) -> Stores:
    teacher, dtype = network.frozen_teacher, stored_type(hardware.precision)

    def image_rows(indices: np.ndarray) -> np.ndarray:
        return np.ones((len(indices), teacher.widths.pooled if teacher else network.width), dtype)

    def caption_rows(indices: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        assert network.text is not None
        return np.ones((len(indices), network.text.width), dtype)

    needs = network.needs
    return Stores(
        image_rows if needs.stored_images else None, caption_rows if needs.stored_captions else None
    )


def made_up_batch(state: State, count: int, sizes: list[int], hardware: Hardware) -> Batch:
    """`count` blank images of one class, with all that the method needs beside them."""
    network, indices = state.network, np.arange(count)
    seeds = np.arange(count * len(sizes)).reshape(count, -1)
    shapes = [(count, size, size, state.spec.pixels.pixel_bytes) for size in sizes]
    class_name = network.classes.names[0] if network.classes else None
    batch = Batch(
        Plan(indices, seeds, stores=made_up_stores(network, hardware)),
        [torch.zeros(shape, dtype=torch.uint8) for shape in shapes] if network.needs.pixels else [],
        [Metadata("", label=0, class_name=class_name)] * count,
    )
    if network.text_spec:
        batch.captions = draw_captions(batch.metadata, indices, network.text_spec.tokenizer)
    batch.read_stored()
    return batch
