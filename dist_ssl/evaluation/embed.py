"""`embed`: each image's features to a folder of Parquet files."""

import hashlib
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import nn

from dist_ssl.catalogue.dataset import Dataset, check_same_data, recorded_shards
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.catalogue.shards import Shard
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import Overrides
from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, UserError
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder, columns
from dist_ssl.evaluation.features import Block, Extractor, readable_blocks
from dist_ssl.evaluation.of_run import StartOn, open_extractor
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints
from dist_ssl.trained.opening import Model
from dist_ssl.trained.sources import Place


class Embeddings(NamedTuple):
    path: Path | str
    rows: int


def embed(
    model: Place,
    data: str,
    out: Path | str,
    overrides: Overrides,
    world: World,
    backbone: nn.Module | None = None,
    start_on: StartOn | None = None,
) -> Embeddings:
    """Goes on from the parts that `out` holds, which as text is a bucket's URL. A collective."""
    folder = EmbeddingFolder(out)
    before: dict[str, Any] = {}

    def known() -> list[Shard]:
        return recorded_shards(before["shards"]) if before else []

    def open_data(config: Config) -> list[Dataset]:
        # Not to be stopped halfway: its thread could take the lock after we have left.
        found = world.on_first(lambda: folder.claim(held), stop_after=None)
        before.update(found or {})
        search = Search([data], config.data, known(), label_field=config.eval.label_field)
        return [open_dataset(search, world)]

    with ExitStack() as held:
        extractor, (opened, (dataset,)) = held.enter_context(
            open_extractor(model, overrides, world, backbone, open_data, start_on)
        )
        config = extractor.config
        job = {
            **world.on_first(lambda: _identity(opened)),
            "settings": config.eval.model_dump(include={"fit", "label_field", "part_size"}),
            "shards": dataset.record(),
        }

        def begin() -> list[range]:
            if before:
                _check_same_job(out, job, before)
                skipped = config.data.skip_shards
                check_same_data(dataset.shards, known(), skipped, "DATA", "Choose an empty folder.")
            parts = readable_blocks(dataset, config.eval.part_size)
            return folder.begin(before or job, extractor.width, parts)

        parts = world.on_first(begin)
        world.on_each(folder.check_shared)
        _write_parts(extractor, dataset, [parts[n] for n in world.share(len(parts))], folder)
        rows = world.on_first(folder.finish)
    say(f"{out} holds the embeddings of {rows:,} images.")
    return Embeddings(out, rows)


def _identity(model: Model) -> dict[str, str]:
    """Where the weights came from, and a digest of all in the model that decides the features."""
    origin, ours, spec = model.source.origin, model.source.ours, model.spec
    if isinstance(ours, checkpoints.Checkpoint):
        digest = hashlib.sha256(ours.files[checkpoints.MODEL])
    else:
        digest = hashlib.sha256(safetensors.torch.save(model.weights.tensors))
        pixels = [spec.mean, spec.std, spec.pixels.bands, spec.pixels.ranges]
        digest.update(digest_of([spec.size, spec.saved()["args"], pixels]).encode())
        origin += f" at views.size={spec.size}"
    return {"checkpoint": origin, "weights": digest.hexdigest()}


def _check_same_job(out: Path | str, job: dict[str, Any], before: dict[str, Any]) -> None:
    if before["weights"] != job["weights"]:
        raise UserError(
            f"{out} was begun with other weights or pixels, those of {before['checkpoint']}. "
            "Give that model and its settings to go on, or choose an empty folder."
        )
    if before["settings"] != job["settings"]:
        first = " ".join(f"eval.{key}={value}" for key, value in before["settings"].items())
        raise UserError(f"{out} was begun with {first}. Keep those, or choose an empty folder.")


def _write_parts(
    extractor: Extractor, dataset: Dataset, own: list[range], folder: EmbeddingFolder
) -> None:
    """A collective."""
    size = extractor.config.eval.batch_size
    pieces = [[part[n : n + size] for n in range(0, len(part), size)] for part in own]
    runs = [piece for part in pieces for piece in part]
    with closing(extractor.blocks(dataset, runs, "Embedding")) as blocks:
        for part, count in zip(own, map(len, pieces), strict=True):
            table = pa.concat_tables(_to_table(block, dataset) for block in islice(blocks, count))
            try:
                folder.write(part, table)
            except (OSError, Failure) as error:
                extractor.world.faults.append(error)
        next(blocks, None)  # Keeps voting until the other ranks are through.
    extractor.world.on_each(folder.wait, stop_after=None)
    extractor.world.vote()


def _to_table(block: Block, dataset: Dataset) -> pa.Table:
    def texts(values: list[str | None]) -> list[str | None]:
        # Parquet takes only UTF-8, which a file's name need not be.
        return [it and it.encode(errors="backslashreplace").decode() for it in values]

    features = block.features.numpy().astype(np.float32)
    return pa.table(
        {
            "shard": texts([dataset.shards[n].name for n in dataset.shard_numbers(block.indices)]),
            "key": texts([about.key for about in block.abouts]),
            "path": texts([about.path for about in block.abouts]),
            "label": [about.label for about in block.abouts],
            "class_name": texts([about.class_name for about in block.abouts]),
            "embedding": pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]),
        },
        schema=columns(features.shape[1]),
    )
