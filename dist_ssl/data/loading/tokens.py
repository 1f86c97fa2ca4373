"""Which of a sample's captions a step takes, as tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_ssl.data.loading.reading import Metadata
from dist_ssl.models.tokenizer import Tokenizer
from dist_ssl.randomness import Purpose, uniforms


class DrawnCaptions(NamedTuple):
    tokens: np.ndarray  # (N, L)
    is_cut: np.ndarray  # (N,)
    numbers: np.ndarray  # (N,): the place of each among its sample's captions


def draw_captions(
    metadata: Sequence[Metadata], seeds: np.ndarray, tokenizer: Tokenizer
) -> DrawnCaptions:
    """By the `(N,)` seeds of the samples' first views. A bad sample gets an empty caption."""
    choices = [meta.captions or ("",) for meta in metadata]
    # The first two of these choose among a sample's images.
    draws = uniforms(seeds, Purpose.SAMPLE_ORDER, 3)[:, 2]
    numbers = (draws * [len(captions) for captions in choices]).astype(np.int64)
    texts = [captions[number] for captions, number in zip(choices, numbers, strict=True)]
    return DrawnCaptions(*tokenizer(texts), numbers)
