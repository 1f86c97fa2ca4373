"""Indexes kept between runs in the user's cache folder. Losing them costs only time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.files import digest_of, write_atomically

_LAYOUT = "index-1"


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "dist-ssl", _LAYOUT)


def _path(key: tuple[Any, ...]) -> Path:
    name = digest_of(key)
    return folder() / name[:2] / name


def recall(*key: Any) -> bytes | None:
    try:
        return _path(key).read_bytes()
    except OSError:
        return None


def remember(content: bytes, *key: Any) -> None:
    # A container's user often has no home to write to.
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _path(key).parent.mkdir(exist_ok=True)
        write_atomically(_path(key), content)


def file_stamp(status: os.stat_result) -> str:
    # Unlike mtime, ctime also moves when a copy keeps its source's date.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
