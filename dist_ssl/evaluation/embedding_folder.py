"""The folder that `embed` writes: Parquet parts that are each whole or absent, and their job."""

import json
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.errors import UserError
from dist_ssl.files import remove_partial_files, replacing, try_lock

FORMAT, VERSION = "dist-ssl-embeddings", 2
# polars takes every file that is not empty for a part. So the job is the metadata of a table with
# the parts' columns and no rows. Other readers pass over names that start with _ or a dot.
_JOB, _DONE, _LOCK = "_job.parquet", "_SUCCESS", ".lock"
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

    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, held: ExitStack) -> dict[str, Any] | None:
        """Lock the folder until `held` closes. Return the job whose parts it holds, if any."""
        has_job = any((self.path / name).exists() for name in (_JOB, _JOB_OF_VERSION_1))
        if self.path.is_file() or (any(self.path.glob("*.parquet")) and not has_job):
            raise UserError(
                f"{self.path} is a file, or holds other Parquet files. Choose an empty folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        if not try_lock(held.enter_context((self.path / _LOCK).open("ab")).fileno()):
            raise UserError(f"Another embed is writing to {self.path}.")
        if not any(self.path.glob(_PARTS)):
            return None
        job = self._read_job()
        if job["version"] > VERSION:
            raise UserError(f"{self.path} was written by a newer dist-ssl. Upgrade to go on.")
        return job

    def begin(self, job: dict[str, Any], width: int, parts: Collection[range]) -> list[range]:
        """Record the job, and return those of its parts that are still to do."""
        remove_partial_files(self.path)
        record = {FORMAT: json.dumps({**job, "format": FORMAT, "version": VERSION})}
        with replacing(self.path / _JOB) as temporary:
            pq.write_table(columns(width).with_metadata(record).empty_table(), temporary)
        (self.path / _JOB_OF_VERSION_1).unlink(missing_ok=True)
        done = set(self.path.glob(_PARTS))
        missing = [part for part in parts if self._file(part) not in done]
        if missing:
            (self.path / _DONE).unlink(missing_ok=True)
        # A newly skipped shard moves the edges of parts. Those are made again, so none overlap.
        for file in done - set(map(self._file, parts)):
            file.unlink()
        return missing

    def check_shared(self) -> None:
        if not (self.path / _JOB).exists():
            raise UserError(f"Not all nodes see {self.path}. Choose a folder that they share.")

    def write(self, part: range, table: pa.Table) -> None:
        with replacing(self._file(part)) as temporary:
            pq.write_table(table, temporary, use_dictionary=["shard", "class_name"])

    def finish(self) -> int:
        """Return the number of rows."""
        (self.path / _DONE).touch()
        return sum(pq.read_metadata(file).num_rows for file in self.path.glob(_PARTS))

    def _file(self, part: range) -> Path:
        return self.path / f"part-{part.start:012d}-{part.stop:012d}.parquet"

    def _read_job(self) -> dict[str, Any]:
        try:
            if (self.path / _JOB).exists():
                return json.loads(pq.read_schema(self.path / _JOB).metadata[FORMAT.encode()])
            return json.loads((self.path / _JOB_OF_VERSION_1).read_bytes())
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"The record of the job in {self.path} is damaged. Choose an empty folder."
            ) from None
