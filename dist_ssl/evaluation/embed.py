"""The `embed` command: features to Parquet, in parts that are each whole or absent."""

import hashlib
import json
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.catalogue.dataset import Dataset, check_same_data, recorded_shards
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Block, readable_blocks
from dist_ssl.evaluation.of_run import open_extractor
from dist_ssl.files import remove_partial_files, replacing, try_lock, write_atomically
from dist_ssl.runs import checkpoints

FORMAT, VERSION = "dist-ssl-embeddings", 1
# Parquet readers pass over names that start with an underscore or a dot.
_JOB, _DONE, _LOCK = "_job.json", "_SUCCESS", ".lock"


def embed(path: Path, data: str, out: Path, overrides: Sequence[str], world: World) -> None:
    """A collective."""
    extractor, checkpoint = open_extractor(path, overrides, world)
    settings = extractor.config.eval
    locks: list[IO[bytes]] = []
    before = world.on_first(lambda: _claim(out, locks))
    known = recorded_shards(before["shards"]) if before else []
    dataset = open_dataset(Search([data], extractor.config.data, known), world)
    job = {
        "format": FORMAT,
        "version": VERSION,
        "checkpoint": os.path.abspath(checkpoint.path),
        "weights": hashlib.sha256(checkpoint.files[checkpoints.MODEL]).hexdigest(),
        "settings": settings.model_dump(include={"fit", "label_field", "part_size"}),
        "shards": dataset.record(),
    }
    skipped = extractor.config.data.skip_shards
    done = world.on_first(lambda: _begin(out, job, before, dataset, skipped))
    world.on_each(lambda: _check_shared(out))
    parts = [it for it in readable_blocks(dataset, settings.part_size) if _name(it) not in done]
    own = [parts[number] for number in world.share(len(parts))]
    pieces = [
        [part[n : n + settings.batch_size] for n in range(0, len(part), settings.batch_size)]
        for part in own
    ]
    blocks = extractor.blocks(dataset, [piece for part in pieces for piece in part], "Embedding")
    for part, count in zip(own, map(len, pieces), strict=True):
        table = pa.concat_tables(_to_table(block, dataset) for block in islice(blocks, count))
        try:
            with replacing(out / _name(part)) as temporary:
                pq.write_table(table, temporary, use_dictionary=["shard", "class_name"])
        except OSError as error:
            world.faults.append(error)
    next(blocks, None)  # Keeps voting until the other ranks are through.
    world.vote()
    world.on_first(lambda: _finish(out))


def _name(part: range) -> str:
    return f"part-{part.start:012d}-{part.stop:012d}.parquet"


def _claim(out: Path, locks: list[IO[bytes]]) -> dict[str, Any] | None:
    """Lock the folder, and return the job that was begun in it, if any."""
    if out.is_file() or (any(out.glob("*.parquet")) and not (out / _JOB).exists()):
        raise UserError(f"{out} is a file, or holds other Parquet files. Choose an empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    locks.append((out / _LOCK).open("ab"))
    if not try_lock(locks[0].fileno()):
        raise UserError(f"Another embed is writing to {out}.")
    if not any(out.glob("*.parquet")):
        return None
    before = json.loads((out / _JOB).read_bytes())
    if before["version"] > VERSION:
        raise UserError(f"{out} was written by a newer dist-ssl. Upgrade to go on with it.")
    return before


def _begin(
    out: Path,
    job: dict[str, Any],
    before: dict[str, Any] | None,
    dataset: Dataset,
    skipped: list[str],
) -> set[str]:
    """Return the names of the parts that are done."""
    if before is None:
        write_atomically(out / _JOB, json.dumps(job))
    elif before["weights"] != job["weights"]:
        raise UserError(
            f"{out} was begun with other weights, those of {before['checkpoint']}. Give that "
            "checkpoint to go on, or choose an empty folder."
        )
    elif before["settings"] != job["settings"]:
        first = " ".join(f"eval.{key}={value}" for key, value in before["settings"].items())
        raise UserError(f"{out} was begun with {first}. Keep those, or choose an empty folder.")
    else:
        recorded = recorded_shards(before["shards"])
        check_same_data(dataset.shards, recorded, skipped, "DATA", "Choose an empty folder.")
    remove_partial_files(out)
    wanted = set(map(_name, readable_blocks(dataset, job["settings"]["part_size"])))
    done = {path.name for path in out.glob("part-*.parquet")}
    # A newly skipped shard moves the edges of parts. Those are made again, so no image is doubled.
    for name in done - wanted:
        (out / name).unlink()
    if wanted - done:
        (out / _DONE).unlink(missing_ok=True)
    return done & wanted


def _check_shared(out: Path) -> None:
    if not (out / _JOB).exists():
        raise UserError(f"Not all nodes see {out}. Choose a folder that they share.")


def _finish(out: Path) -> None:
    (out / _DONE).touch()
    rows = sum(pq.read_metadata(path).num_rows for path in out.glob("part-*.parquet"))
    say(f"{out} holds the embeddings of {rows:,} images.")


def _to_table(block: Block, dataset: Dataset) -> pa.Table:
    def texts(values: list[str | None]) -> pa.Array:
        # Parquet takes only UTF-8, which a file's name need not be.
        clean = [it and it.encode(errors="backslashreplace").decode() for it in values]
        return pa.array(clean, pa.string())

    features = block.features.numpy().astype(np.float32)
    return pa.table(
        {
            "shard": texts([dataset.shards[n].name for n in dataset.shard_numbers(block.indices)]),
            "key": texts([about.key for about in block.abouts]),
            "path": texts([about.path for about in block.abouts]),
            "label": pa.array([about.label for about in block.abouts], pa.int64()),
            "class_name": texts([about.class_name for about in block.abouts]),
            "embedding": pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]),
        }
    )
