"""Some captions of the scored set, with the images that are nearest to them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.retrieval import Example
from dist_ssl.job.monitoring.gallery import legible_rows
from dist_ssl.runs.reporting import pictures

_LONGEST_CAPTION = 300


def caption_sheet(
    extractor: Extractor, dataset: Dataset, examples: list[Example]
) -> Callable[[], bytes]:
    """Reads the images on the first rank, and returns what draws them there. A collective."""
    own = [np.array(example.indices) for example in examples] if extractor.world.is_first else []
    batches = extractor.batches(dataset, own, "Reading the nearest images", describe=False)
    rows = [batch.pixels[0].copy() for batch in batches]
    return partial(_draw, rows, examples, extractor.spec.pixels)


def _draw(rows: list[np.ndarray], examples: list[Example], pixels: PixelFormat) -> bytes:
    lines = [example.caption[:_LONGEST_CAPTION] for example in examples]
    framed = [
        (down, across)
        for down, example in enumerate(examples)
        for across, is_right in enumerate(example.are_right)
        if is_right
    ]
    return pictures.sheet(legible_rows(rows, pixels), comment="\n".join(lines), framed=framed)
