"""The folder of `embed` or `predict`: Parquet parts that are each whole or absent, and its job."""

import fnmatch
import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.config.releases import FORMAT_VERSION
from dist_ssl.distributed.processes.background import OneAtATime
from dist_ssl.errors import UserError
from dist_ssl.storage.store import Store, at_once

# From version 3, the job's digests of the data cover its labels, and it describes its backbone.
FORMAT, VERSION = "dist-ssl-embeddings", FORMAT_VERSION
# polars takes every file that is not empty for a part. So the job is the metadata of a table with
# the parts' columns and no rows. Other readers pass over names that start with _ or a dot.
_JOB, _DONE, _LOCK = "_job.parquet", "_SUCCESS", ".lock"
_JOB_OF_VERSION_1 = "_job.json"
_PARTS = "part-*.parquet"
# Far more than a part's footer takes.
_BYTES_AT_THE_END = 2**17
_PARTS_AT_ONCE = 4
# The record of what a folder was begun with: its model, settings and data.
Job = dict[str, Any]
COMMON_COLUMNS = pa.schema(
    {
        "shard": pa.string(),
        "key": pa.string(),
        "path": pa.string(),
        "label": pa.int64(),
        "class_name": pa.string(),
    }
)
# Only for data with tiles or slices.
PLACE_COLUMNS = pa.schema(
    {
        "x": pa.int64(),
        "y": pa.int64(),
        "map_x": pa.float64(),
        "map_y": pa.float64(),
        "slice": pa.int64(),
    }
)


def as_utf8(text: str | None) -> str | None:
    """Parquet takes only UTF-8, which a file's name need not be."""
    return text and text.encode(errors="backslashreplace").decode()


def as_lists(values: np.ndarray) -> pa.Array:
    """`(N, ...)` to N nested lists of float32, of fixed lengths."""
    lists = pa.array(values.astype(np.float32).ravel())
    for length in reversed(values.shape[1:]):
        lists = pa.FixedSizeListArray.from_arrays(lists, length)
    return lists


class EmbeddingFolder:
    """A part is known by its range of sample indices. Only the claimer may begin and finish."""

    def __init__(self, store: Store) -> None:
        self.store, self._writer = store, OneAtATime()
        # Until all that `write` was given is there.
        self.wait = self._writer.wait

    def __str__(self) -> str:
        return str(self.store)

    def claim(self, held: ExitStack) -> Job | None:
        """Lock the folder until `held` closes. Return the job whose parts it holds, if any."""
        store, names = self.store, self.store.list().keys()
        if fnmatch.filter(names, "*.parquet") and not {_JOB, _JOB_OF_VERSION_1} & names:
            raise UserError(f"{store} holds other Parquet files. Choose an empty folder.")
        held.enter_context(store.lease(_LOCK))
        return self._read_job() if self._parts() else None

    def finished_job(self) -> Job:
        """For readers."""
        names = self.store.list().keys()
        if not {_JOB, _JOB_OF_VERSION_1} & names:
            raise UserError(f"{self} is no folder that `dist-ssl embed` wrote.")
        if _DONE not in names:
            raise UserError(f"Embedding into {self} has not finished. Wait, or run embed again.")
        job = self._read_job()
        if job.get("command", "embed") != "embed":
            raise UserError(f"{self} holds predictions. Give a folder that `dist-ssl embed` wrote.")
        return job

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The parts in their order. A few are read at a time."""
        names, read = list(self._parts()), partial(self._read_part, columns=columns)
        for first in range(0, len(names), _PARTS_AT_ONCE):
            yield from at_once(read, names[first : first + _PARTS_AT_ONCE])

    def begin(self, job: Job, schema: pa.Schema, parts: Collection[range]) -> list[range]:
        """Record the job, and return those of its parts that are still to do."""
        # A job keeps the version that it began in, which says how to read its digests.
        record = {**job, "format": FORMAT, "version": max(2, job.get("version", VERSION))}
        metadata = {**(schema.metadata or {}), FORMAT: json.dumps(record)}
        self.store.put(_JOB, _as_parquet(schema.with_metadata(metadata).empty_table()))
        done = self._parts().keys()
        missing = [part for part in parts if _name(part) not in done]
        # A newly skipped shard moves the edges of parts. Those are made again, so none overlap.
        stale = {_JOB_OF_VERSION_1, *(done - set(map(_name, parts)))}
        if missing:
            stale.add(_DONE)
        self.store.remove(*sorted(stale.intersection(self.store.list())))
        return missing

    @property
    def has_begun(self) -> bool:
        return self.store.get(_JOB) is not None

    def check_shared(self) -> None:
        if not self.has_begun:
            raise UserError(f"Not all nodes see {self.store}. Choose a folder that they share.")

    def write(self, part: range, table: pa.Table) -> None:
        """While the next is computed."""
        self._writer.start(lambda: self.store.put(_name(part), _as_parquet(table)))

    def count_rows(self) -> int:
        def count(part: tuple[str, int]) -> int:
            name, size = part
            end = self.store.get(name, max(0, size - _BYTES_AT_THE_END), size)
            return pq.read_metadata(pa.BufferReader(end)).num_rows

        return sum(at_once(count, self._parts().items()))

    def finish(self) -> None:
        self.store.put(_DONE, b"")

    def _parts(self) -> dict[str, int]:
        sizes = self.store.list()
        return {name: sizes[name] for name in fnmatch.filter(sizes, _PARTS)}

    def _read_part(self, name: str, columns: list[str] | None) -> pa.Table:
        content = self.store.get(name) or b""
        try:
            return pq.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError):
            raise UserError(
                f"{self.store.place(name)} is damaged. Remove it, and repeat the command that "
                "wrote it."
            ) from None

    def _read_job(self) -> Job:
        try:
            if (table := self.store.get(_JOB)) is not None:
                job = json.loads(pq.read_schema(pa.BufferReader(table)).metadata[FORMAT.encode()])
            else:
                job = json.loads(self.store.get(_JOB_OF_VERSION_1) or "")
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"The record of the job in {self} is damaged. Choose an empty folder."
            ) from None
        if job["version"] > VERSION:
            raise UserError(f"{self} was written by a newer dist-ssl. Upgrade to go on.")
        return job


def _as_parquet(table: pa.Table) -> bytes:
    file = pa.BufferOutputStream()
    pq.write_table(table, file, use_dictionary=["shard", "class_name"])
    return file.getvalue().to_pybytes()


def _name(part: range) -> str:
    return f"part-{part.start:012d}-{part.stop:012d}.parquet"
