"""Opens a path as a `Disk`, and a URL as a `BucketStore`."""

import os
from pathlib import Path

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.storage.bucket_store import BucketStore
from dist_ssl.storage.disk import Disk
from dist_ssl.storage.store import Store

Folder = Store | str | os.PathLike[str]


def open_store(folder: Folder, settings: Data | None = None) -> Store:
    """Reads and changes nothing. `settings` say how often a bucket's requests are tried."""
    if isinstance(folder, Store):
        return folder
    location = os.fspath(folder)
    return BucketStore(location, settings) if is_url(location) else Disk(Path(location))


def store_and_name(file: str | os.PathLike[str], settings: Data | None = None) -> tuple[Store, str]:
    """The folder that holds a file, and the file's name. For a whole bucket, the name is empty."""
    folder, name = os.path.split(file)
    if is_url(location := os.fspath(file)) and not is_url(folder):
        folder, name = location, ""
    return open_store(folder, settings), name
