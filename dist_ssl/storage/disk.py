"""A `Store` on a disk. Changes are atomic renames, and the lease is a file lock."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from dist_ssl.errors import InUse, TakenOver, UserError
from dist_ssl.files import remove_partial_files, sync, try_lock, write_atomically
from dist_ssl.storage.store import Store

_STAGE = ".writing"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Disk(Store):
    commits_folders = True

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root, self.location = root, str(root)

    def place(self, name: str = "") -> Path | str:
        return self.root / name

    def under(self, folder: str) -> "Disk":
        return Disk(self.root / folder)

    def folders_with(self, name: str) -> Sequence[str]:
        """A link to such a folder counts. Other links are not followed: they may lead into data."""
        found = []
        for top, folders, files in os.walk(self.root):
            folders.sort()
            if name in files:
                found.append(Path(top))
            links = filter(Path.is_symlink, (Path(top, folder) for folder in folders))
            found += [link for link in links if os.path.exists(link / name)]
        return ["/".join(folder.relative_to(self.root).parts) for folder in found]

    def list(self, folder: str = "", *, deep: bool = False) -> dict[str, int]:
        sizes = {}
        with suppress(*_ABSENT), os.scandir(self.root / folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    with suppress(FileNotFoundError):
                        sizes[entry.name] = entry.stat(follow_symlinks=False).st_size
                elif deep:
                    inside = Disk.list(self, os.path.join(folder, entry.name), deep=True)
                    sizes |= {f"{entry.name}/{name}": size for name, size in inside.items()}
                else:
                    sizes[f"{entry.name}/"] = 0
        return dict(sorted(sizes.items()))

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        with suppress(*_ABSENT), (self.root / name).open("rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)
        return None

    def put(self, name: str, content: bytes | str, *, durable: bool = True) -> None:
        write_atomically(self._path_to_write(name), content, durable=durable)

    def append_to(self, name: str) -> BinaryIO:
        """For a log, whose readers expect that its last line may be cut."""
        return self._path_to_write(name).open("a+b")

    @contextmanager
    def stage(self) -> Iterator[Path]:
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root, prefix=".stage-") as folder:
            yield Path(folder)

    def move_in(self, name: str, staged: Path) -> None:
        sync(staged)
        sync(staged.replace(self._path_to_write(name)).parent)

    @contextmanager
    def commit(self, folder: str) -> Iterator[Path]:
        """Yield an empty folder, whose files appear together if the block succeeds."""
        with self._stage_beside(folder) as stage:
            stage.mkdir()
            yield stage
            for path in (*stage.iterdir(), stage):
                sync(path)
            self.check_lease()
            sync(stage.rename(self.root / folder).parent)

    def on_disk(self, names: Iterable[str]) -> "nullcontext[Path]":
        return nullcontext(self.root)

    def remove(self, *names: str) -> None:
        for name in names:
            if not name.endswith("/"):
                self.check_lease()
                (self.root / name).unlink(missing_ok=True)
            elif (self.root / name).is_dir():
                # Renamed first, so that a kill leaves no half of it under its name.
                with self._stage_beside(name) as stage:
                    (self.root / name).rename(stage)

    def rename_folder(self, folder: str, new_name: str) -> None:
        (self.root / folder).rename(self._path_to_write(new_name))

    @contextmanager
    def lease(self, name: str) -> Iterator[None]:
        with closing(FileLock(self, name)) as lock:
            if not lock.take():
                raise InUse(self.location)
            remove_partial_files(self.root)
            yield

    def _path_to_write(self, name: str) -> Path:
        self.check_lease()
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    @contextmanager
    def _stage_beside(self, folder: str) -> Iterator[Path]:
        stage = self._path_to_write(folder).with_name(_STAGE)
        shutil.rmtree(stage, ignore_errors=True)
        try:
            yield stage
        finally:
            self.check_lease()  # If the lease is lost, the stage is its next holder's.
            shutil.rmtree(stage, ignore_errors=True)


class FileLock:
    """A disk's lease, which a killed process gives up. Opening it changes no existing file."""

    def __init__(self, disk: Disk, name: str) -> None:
        self._path, self._location = disk.root / name, disk.location
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab")
        except OSError as error:
            cause = "it is a file" if disk.root.is_file() else error.strerror
            raise UserError(f"Cannot write to {disk}: {cause}. Choose another folder.") from None

    def take(self) -> bool:
        return try_lock(self._file.fileno())

    def replace(self) -> None:
        """Take over a dead machine's lock by making a new file. Its holder then sees `is_lost`."""
        self._path.unlink(missing_ok=True)
        self._file, stale = self._path.open("ab"), self._file
        stale.close()

    @property
    def is_lost(self) -> bool:
        with suppress(FileNotFoundError):
            return self._path.stat().st_ino != os.fstat(self._file.fileno()).st_ino
        return False

    def check(self) -> None:
        if self.is_lost:
            raise TakenOver(self._location)

    def close(self) -> None:
        self._file.close()
