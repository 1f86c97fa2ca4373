"""What `dist_ssl.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from dist_ssl.runs.metrics import Row, read_rows
from dist_ssl.runs.reporting.curves import Curves
from dist_ssl.runs.status import read_status
from dist_ssl.storage.store import Store


@dataclass(frozen=True)
class Run:
    """A run folder as it was when the launch ended. It stands for `path` wherever one is taken."""

    # For a run in a bucket, its URL.
    path: Path | str
    state: str
    step: int
    metrics: list[Row] = field(repr=False)

    @classmethod
    def at(cls, store: Store) -> Self:
        status = read_status(store)
        return cls(store.place(), status["state"], status["step"], list(read_rows(store)))

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        return Curves(self.metrics).html()
