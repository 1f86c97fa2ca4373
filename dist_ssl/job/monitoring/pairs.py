"""A picture of the main views of a batch's first images, as the backbone gets them."""

import torch

from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Views
from dist_ssl.data.loading.loader import Batch
from dist_ssl.data.views.colour import Augment, Normalise, draw_parameters
from dist_ssl.runs.reporting import pictures

_PAIRS = 12


def pairs_sheet(views: Views, batch: Batch, pixels: PixelFormat = PHOTOS) -> bytes:
    augment = Augment(views, Normalise((0,), (1,), torch.device("cpu"), torch.float32, pixels))
    shown, rows = batch.first(_PAIRS), []
    for view in range(views.main_crops):
        parameters = draw_parameters(views, view, shown.plan.seeds[:, view], pixels)
        images = augment(shown.pixels[view], torch.from_numpy(parameters).float())
        rows.append(images.permute(0, 2, 3, 1))
    return pictures.sheet(list(pictures.legible(torch.stack(rows).numpy(), pixels)))
