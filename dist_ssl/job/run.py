"""What `dist_ssl.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from dist_ssl.reporting.curves import curves_html
from dist_ssl.runs.metrics import Row, read_rows
from dist_ssl.runs.status import read_status


@dataclass(frozen=True)
class Run:
    """A run folder as it was when the launch ended. It stands for `path` wherever one is taken."""

    path: Path
    state: str
    step: int
    metrics: list[Row] = field(repr=False)

    @classmethod
    def at(cls, path: Path) -> Self:
        status = read_status(path)
        return cls(path, status["state"], status["step"], list(read_rows(path)))

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        return curves_html(self.path)
