"""The folder that `embed` writes: Parquet parts that are each whole or absent, and their job."""

import json
from collections.abc import Collection
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.errors import UserError
from dist_ssl.evaluation.table_places import InBucket, OnDisk

FORMAT, VERSION = "dist-ssl-embeddings", 2
# polars takes every file that is not empty for a part. So the job is the metadata of a table with
# the parts' columns and no rows. Other readers pass over names that start with _ or a dot.
_JOB, _DONE = "_job.parquet", "_SUCCESS"
_JOB_OF_VERSION_1 = "_job.json"
_PARTS = "part-*.parquet"


def columns(width: int) -> pa.Schema:
    return pa.schema(
        {
            "shard": pa.string(),
            "key": pa.string(),
            "path": pa.string(),
            "label": pa.int64(),
            "class_name": pa.string(),
            "embedding": pa.list_(pa.float32(), width),
        }
    )


class EmbeddingFolder:
    """A part is known by its range of sample indices. Only the claimer may begin and finish."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self._place = OnDisk(path) if isinstance(path, Path) else InBucket(path)
        # Until all that `write` was given is there.
        self.wait = self._place.wait

    def claim(self, held: ExitStack) -> dict[str, Any] | None:
        """Lock the folder until `held` closes. Return the job whose parts it holds, if any."""
        names = self._place.names()
        if any(it.endswith(".parquet") for it in names) and not {_JOB, _JOB_OF_VERSION_1} & names:
            raise UserError(f"{self.path} holds other Parquet files. Choose an empty folder.")
        held.enter_context(self._place.locked())
        if not self._parts():
            return None
        job = self._read_job()
        if job["version"] > VERSION:
            raise UserError(f"{self.path} was written by a newer dist-ssl. Upgrade to go on.")
        return job

    def begin(self, job: dict[str, Any], width: int, parts: Collection[range]) -> list[range]:
        """Record the job, and return those of its parts that are still to do."""
        record = {FORMAT: json.dumps({**job, "format": FORMAT, "version": VERSION})}
        self._put(_JOB, columns(width).with_metadata(record).empty_table())
        self.wait()
        done = self._parts()
        missing = [part for part in parts if _name(part) not in done]
        # A newly skipped shard moves the edges of parts. Those are made again, so none overlap.
        stale = {_JOB_OF_VERSION_1, *[_DONE] * bool(missing)} | done - set(map(_name, parts))
        self._place.remove(*sorted(stale & self._place.names()))
        return missing

    def check_shared(self) -> None:
        if self._place.get(_JOB) is None:
            raise UserError(f"Not all nodes see {self.path}. Choose a folder that they share.")

    def write(self, part: range, table: pa.Table) -> None:
        self._put(_name(part), table)

    def finish(self) -> int:
        """Return the number of rows."""
        self._place.put(_DONE, b"")
        self.wait()
        return self._place.count_rows(self._parts())

    def _parts(self) -> set[str]:
        return {it for it in self._place.names() if fnmatch(it, _PARTS)}

    def _put(self, name: str, table: pa.Table) -> None:
        file = pa.BufferOutputStream()
        pq.write_table(table, file, use_dictionary=["shard", "class_name"])
        self._place.put(name, file.getvalue().to_pybytes())

    def _read_job(self) -> dict[str, Any]:
        try:
            if (table := self._place.get(_JOB)) is not None:
                return json.loads(pq.read_schema(pa.BufferReader(table)).metadata[FORMAT.encode()])
            return json.loads(self._place.get(_JOB_OF_VERSION_1) or "")
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"The record of the job in {self.path} is damaged. Choose an empty folder."
            ) from None


def _name(part: range) -> str:
    return f"part-{part.start:012d}-{part.stop:012d}.parquet"
