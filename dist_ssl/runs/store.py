"""A run's folder as a few operations, each of which happens whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dist_ssl.files import replacing, sync

_STAGE = ".writing"


@dataclass(frozen=True)
class Store:
    """Names are paths below `root`. Before each change, `check_lease` may raise to forbid it."""

    root: Path
    check_lease: Callable[[], None] = lambda: None

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.root / name).read_bytes()
        return None

    def list(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.root / folder))
        return []

    def put(self, name: str, content: bytes | str, *, durable: bool = True) -> None:
        self.check_lease()
        (self.root / name).parent.mkdir(exist_ok=True)
        with replacing(self.root / name, durable=durable) as temporary:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def commit(self, name: str) -> Iterator[Path]:
        """Yield an empty folder, whose files appear together under `name` if the block succeeds."""
        with self._stage(name) as stage:
            stage.mkdir(parents=True)
            yield stage
            for path in (*stage.iterdir(), stage):
                sync(path)
            self.check_lease()
            stage.rename(self.root / name)
            sync(stage.parent)

    def remove(self, name: str) -> None:
        """A file, or a folder that was committed."""
        if not (self.root / name).is_dir():
            self.check_lease()
            (self.root / name).unlink(missing_ok=True)
            return
        # Renamed first, so that a kill leaves no half of it under its name.
        with self._stage(name) as stage:
            (self.root / name).rename(stage)

    def rename(self, name: str, new_name: str) -> None:
        self.check_lease()
        (self.root / name).rename(self.root / new_name)

    @contextmanager
    def _stage(self, name: str) -> Iterator[Path]:
        self.check_lease()
        stage = (self.root / name).with_name(_STAGE)
        shutil.rmtree(stage, ignore_errors=True)
        try:
            yield stage
        finally:
            self.check_lease()  # It may be the next owner's by now.
            shutil.rmtree(stage, ignore_errors=True)
