"""Time and added memory of a search, of near-duplicates and of retrieval scores, on random rows."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, seconds, spread
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.embedding_folder import COMMON_COLUMNS, EmbeddingFolder
from dist_ssl.evaluation.retrieval import Captioned, retrieve
from dist_ssl.evaluation.search import near_duplicates, nearest_rows
from dist_ssl.storage.disk import Disk

_WIDTH, _PART = 384, 4096
_COLUMNS = COMMON_COLUMNS.append(pa.field("embedding", pa.list_(pa.float32(), _WIDTH)))


def _folder(path: Path, parts: int) -> EmbeddingFolder:
    folder, random = EmbeddingFolder(Disk(path)), np.random.default_rng(0)
    for first in range(0, parts * _PART, _PART):
        rows = range(first, first + _PART)
        values = random.standard_normal(_PART * _WIDTH, np.float32)
        table = dict.fromkeys(_COLUMNS.names, (None,) * _PART)
        table |= {"path": [f"{row}.jpg" for row in rows]}
        table |= {"embedding": pa.FixedSizeListArray.from_arrays(values, _WIDTH)}
        folder.write(rows, pa.table(table, _COLUMNS))
    folder.wait()
    return folder


def _all_in_memory(path: Path, query: np.ndarray) -> np.ndarray:
    vectors = np.stack(pq.read_table(path)["embedding"].to_numpy())
    return np.argsort(-(vectors @ query) / np.linalg.norm(vectors, axis=1))[:10]


def _report(name: str, work: Callable[[], object], repeats: int) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        added = added_memory_mb(work)
        times = [seconds(work) for _ in range(repeats)]
    print(f"{name}: {spread(times, 2)} s; adds {added:,.0f} MB", flush=True)


def run(inputs: Inputs) -> None:
    query, repeats = torch.randn(1, _WIDTH), inputs.repeats
    folders = {parts: _folder(inputs.scratch / f"vectors-{parts}", parts) for parts in (12, 120)}
    for parts, folder in folders.items():
        _report(f"search in {parts * _PART:,}", partial(nearest_rows, folder, query, 10), repeats)
    _report(f"duplicates in {12 * _PART:,}", lambda: [*near_duplicates(folders[12], 0.95)], repeats)
    images, captions = np.arange(5000), list(map(str, range(25_000)))
    features = (torch.randn(len(rows), 512) for rows in (images, captions))
    part = Captioned(*features, np.full(len(images), 5), captions, images)
    _report(
        "retrieval, 5,000 x 25,000", partial(retrieve, part, World(torch.device("cpu"))), repeats
    )
    whole = partial(_all_in_memory, inputs.scratch / "vectors-120", query[0].numpy())
    _report(f"pyarrow and numpy, all {120 * _PART:,} in memory", whole, repeats)
