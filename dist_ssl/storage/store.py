"""A folder of files that are each whole or absent, on a disk or in a bucket."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_REQUESTS_AT_ONCE = 8


class Store(ABC):
    """A file's name is its path below `location`. Threads may share a store.

    In a listing and for `remove`, a folder's name ends with a slash.
    """

    location: str
    # Whether a folder can appear with all its files at once.
    commits_folders: bool

    def __init__(self) -> None:
        # Called before each change. It raises if this store's lease has been lost.
        self.check_lease: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def place(self, name: str = "") -> Path | str:
        """A file's location as users write it: a Path, or a URL as text."""

    @abstractmethod
    def under(self, folder: str) -> "Store":
        """The store of a sub-folder. It does not share this one's lease."""

    @abstractmethod
    def folders_with(self, name: str) -> Sequence[str]:
        """The folders, at any depth, that hold a file of that name. "" is the store itself."""

    @abstractmethod
    def list(self, folder: str = "", *, deep: bool = False) -> dict[str, int]:
        """Sizes by name within `folder`, sorted. A `deep` listing has only files."""

    @abstractmethod
    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """A file's bytes, or a range of them. None if the file is absent."""

    @abstractmethod
    def put(self, name: str, content: bytes | str, *, durable: bool = True) -> None:
        """Write a whole file. Unless it is `durable`, a power cut may undo that."""

    @abstractmethod
    def stage(self) -> AbstractContextManager[Path]:
        """An empty folder on this machine, for files that `move_in` will take."""

    @abstractmethod
    def move_in(self, name: str, staged: Path) -> None: ...

    @abstractmethod
    def on_disk(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        """A folder on this machine with those of the files that exist. Only for reading."""

    @abstractmethod
    def remove(self, *names: str) -> None: ...

    @abstractmethod
    def rename_folder(self, folder: str, new_name: str) -> None: ...

    @abstractmethod
    def lease(self, name: str) -> AbstractContextManager[object]:
        """Keep other writers out, or raise InUse. The lock is kept under `name`."""

    def holds(self, name: str) -> bool:
        """Whether it is a file, or a folder with one. A versioned bucket lists empty folders."""
        parent, base = os.path.split(name)
        beside = self.list(parent)
        return base in beside or (f"{base}/" in beside and bool(self.list(name, deep=True)))


def as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def at_once(work: Callable[[T], R], items: Iterable[T], most: int = _REQUESTS_AT_ONCE) -> list[R]:
    """`map` on threads, for requests, which spend their time waiting."""
    with ThreadPoolExecutor(most) as pool:
        return list(pool.map(work, items))
