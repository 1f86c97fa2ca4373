"""A picture of the two main views of a batch's first images, as the backbone gets them."""

import torch

from dist_ssl.config.schema import Views
from dist_ssl.loading.loader import Batch
from dist_ssl.reporting import pictures
from dist_ssl.views.colour import Augment, Normalise, draw_parameters

_PAIRS = 12


def pairs_sheet(views: Views, batch: Batch) -> bytes:
    augment = Augment(views, Normalise((0,) * 3, (1,) * 3, torch.device("cpu"), torch.float32))
    rows = []
    for view in range(2):
        parameters = draw_parameters(views, view, batch.plan.seeds[:_PAIRS, view])
        images = augment(batch.pixels[view][:_PAIRS], torch.from_numpy(parameters).float())
        rows.append(list((255 * images).round().byte().permute(0, 2, 3, 1).numpy()))
    return pictures.sheet(rows)
