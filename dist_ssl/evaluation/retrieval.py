"""How well captions find their images, and images their captions. Features stay on their ranks."""

import hashlib
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import nearest
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor, own_blocks
from dist_ssl.evaluation.holdout import standard_error
from dist_ssl.progress import tracked
from dist_ssl.runs.scores import RECALL

_RANKS = (1, 5)
_QUERIES_AT_ONCE = 1024
_EXAMPLES = 6


@dataclass
class Captioned:
    """This rank's part. In rank order, the parts are the data set in its own order."""

    images: Tensor  # (n, C) on the host
    texts: Tensor  # (m, C): those of the first image, then those of the next
    counts: np.ndarray  # (n,): how many captions each image has
    captions: list[str]
    indices: np.ndarray  # (n,): of the samples


class Example(NamedTuple):
    caption: str
    # The samples that are nearest to it, and for each whether it has this caption.
    indices: list[int]
    are_right: list[bool]


class Retrieval(NamedTuple):
    scores: dict[str, float]
    images: int
    captions: int
    examples: list[Example]


def extract_captioned(extractor: Extractor, dataset: Dataset) -> Captioned:
    """A collective."""
    assert extractor.text
    own = own_blocks(dataset, extractor.config.eval.batch_size, extractor.world)
    none = torch.empty(0, extractor.width, dtype=extractor.dtype)
    images, texts, indices = [none], [none], [np.empty(0, np.int64)]
    counts: list[int] = []
    captions: list[str] = []
    with closing(extractor.blocks(dataset, own, "Features of images and captions")) as blocks:
        for block in blocks:
            # Block by block, so that a caption is in the same batch on any number of ranks.
            of_block = [caption for meta in block.metadata for caption in meta.captions]
            texts.append(extractor.text.encode(of_block))
            images.append(block.features)
            indices.append(block.indices)
            counts += [len(meta.captions) for meta in block.metadata]
            captions += of_block
    features = torch.cat(images), torch.cat(texts)
    return Captioned(*features, np.array(counts, np.int64), captions, np.concatenate(indices))


def retrieve(part: Captioned, world: World) -> Retrieval:
    """A caption is right for every image that has those very words. A collective."""
    counts, indices, digests = (
        np.concatenate(world.gather(own))
        for own in (part.counts, part.indices, _digests(part.captions))
    )
    if len(counts) < 2:
        raise Unscorable("Retrieval needs two readable images with captions, or more.")
    words = np.unique(digests, return_inverse=True)[1]
    pairs = np.repeat(np.arange(len(counts)), counts) * len(words) + words

    def are_pairs(images: np.ndarray, captions: np.ndarray) -> np.ndarray:
        return np.isin(images * len(words) + words[captions], pairs)

    found_images, own_captions = _nearest_rows(part.texts, part.images, world)
    found_captions, own_images = _nearest_rows(part.images, part.texts, world)
    from_text = are_pairs(found_images, own_captions[:, None])
    directions = {
        "text_to_image": (from_text, len(words)),
        "image_to_text": (are_pairs(own_images[:, None], found_captions), len(counts)),
    }
    scores = {
        f"{name}_r{rank}": 100 * sum(world.gather(int(right[:, :rank].any(1).sum()))) / total
        for name, (right, total) in directions.items()
        for rank in _RANKS
    }
    mean = (scores["text_to_image_r1"] + scores["image_to_text_r1"]) / 2
    scores |= {RECALL.key: mean, RECALL.error_key: standard_error(mean, len(counts))}
    shown = (2 * np.arange(_EXAMPLES) + 1) * len(words) // (2 * _EXAMPLES)
    own_examples = [
        Example(part.captions[row], indices[found_images[row]].tolist(), from_text[row].tolist())
        for row in np.flatnonzero(np.isin(own_captions, shown))
    ]
    examples = [example for of_rank in world.gather(own_examples) for example in of_rank]
    return Retrieval(scores, len(counts), len(words), examples)


def _digests(captions: list[str]) -> np.ndarray:
    digests = (hashlib.sha256(caption.encode()).digest()[:8] for caption in captions)
    return np.frombuffer(b"".join(digests), np.int64)


def _nearest_rows(queries: Tensor, rows: Tensor, world: World) -> tuple[np.ndarray, np.ndarray]:
    """For this rank's `(q, C)` queries: the nearest of all ranks' rows `(q, 5)`, and the queries'
    own numbers `(q,)`. A collective.
    """
    row_counts, query_counts = world.gather(len(rows)), world.gather(len(queries))
    first_row, first_query = (sum(counts[: world.rank]) for counts in (row_counts, query_counts))
    size, most, found = max(1, _QUERIES_AT_ONCE // world.size), max(_RANKS), []
    for first in tracked("Retrieval", range(0, max(query_counts), size), unit="batches"):
        world.vote()
        asked = world.gather(queries[first : first + size].numpy())
        joined = torch.from_numpy(np.concatenate(asked)).to(world.device)
        answers = world.gather(nearest.candidates(joined, rows, first_row, most).cpu().numpy())
        start = sum(map(len, asked[: world.rank]))
        own = slice(start, start + len(asked[world.rank]))
        found.append(nearest.best_of([torch.from_numpy(part[own]) for part in answers], most))
    return nearest.rows_of(torch.cat(found)).numpy(), first_query + np.arange(len(queries))
