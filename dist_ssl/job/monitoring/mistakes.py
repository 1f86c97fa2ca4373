"""The scored images that a fine-tuned model is most wrong about."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image
from torch import Tensor

from dist_ssl.config.mask_classes import UNLABELLED
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.views.masks import WholeWithMask, nearest
from dist_ssl.evaluation.confusion import predicted_mask
from dist_ssl.evaluation.features import Extractor, read_batches
from dist_ssl.job.monitoring.gallery import legible_rows
from dist_ssl.models.task_heads import Predictor
from dist_ssl.runs.reporting import pictures
from dist_ssl.runs.reporting.confusion import class_colour

_MASKS_SHOWN, _SIDE_OF_A_MASK = 6, 196


def mistakes_sheet(extractor: Extractor, dataset: Dataset, worst: list[int]) -> Callable[[], bytes]:
    """Reads the images on the first rank, and returns what draws them there. A collective."""
    assert extractor.head
    spec, masks, cutter = extractor.spec, extractor.head.spec.classes.masks, extractor.cutter
    if masks:
        cutter = WholeWithMask(spec.size, pixels=spec.pixels, classes=masks)
        worst = worst[:_MASKS_SHOWN]
    own = [np.array(worst)] if extractor.world.is_first else []
    batches = read_batches(
        dataset, own, cutter, extractor.config, extractor.world, "Reading the worst mistakes"
    )
    read = [(batch.pixels[0].copy(), batch.metadata) for batch in batches]
    return lambda: _draw(extractor, *read[0])


def _draw(extractor: Extractor, pixels: np.ndarray, metadata: list[Metadata]) -> bytes:
    """Each image has a line in the picture's comment, whose parts are divided by tabs."""
    assert extractor.head
    classes = extractor.head.spec.classes
    predictor = replace(extractor, backbone=Predictor(extractor.backbone, extractor.head))
    probabilities = predictor.encode(pixels)
    (images,) = legible_rows([pixels], extractor.spec.pixels)
    lines = [[meta.path or meta.key] for meta in metadata]
    if classes.masks:
        rows = _with_masks(images, [meta.mask for meta in metadata], probabilities)
        sheet = partial(pictures.sheet, rows, side=_SIDE_OF_A_MASK)
    else:
        for line, meta, row in zip(lines, metadata, probabilities, strict=True):
            line += [f"is {meta.meaning}", f"{classes.names[row.argmax()]}: {row.max():.0%}"]
        sheet = partial(pictures.sheet, [images])
    comment = "\n".join("\t".join(" ".join(part.split()) for part in line) for line in lines)
    return sheet(comment=comment)


def _with_masks(
    images: np.ndarray, masks: list[np.ndarray], probabilities: Tensor
) -> list[list[np.ndarray]]:
    """Three rows: the images, then with their masks, then with the predicted ones."""
    shape = (_SIDE_OF_A_MASK, _SIDE_OF_A_MASK)
    large = [np.asarray(Image.fromarray(image).resize(shape)) for image in images]
    true = [nearest(mask, (0, 0, 1, 1), (1, 1), _SIDE_OF_A_MASK) for mask in masks]
    predicted = [predicted_mask(row, shape).numpy() for row in probabilities]
    return [large, list(map(_tinted, large, true)), list(map(_tinted, large, predicted))]


def _tinted(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    colours = np.array([*map(class_colour, range(UNLABELLED)), (0, 0, 0)])
    return (0.35 * image + 0.65 * colours[mask]).astype(np.uint8)
