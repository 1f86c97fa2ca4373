"""Indexes kept between runs in the user's cache folder. Losing them costs only time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.files import digest_of, write_atomically
from dist_ssl.storage import local
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.seals import seal, unseal

_LAYOUT = "index-3"


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "dist-ssl", _LAYOUT)


def _path(key: tuple[Any, ...]) -> Path:
    name = digest_of(key)
    return folder() / name[:2] / name


def recall(*key: Any) -> bytes | None:
    """None if it is absent or in any way damaged."""
    try:
        with local.open_file(str(_path(key))) as file:
            return unseal(file.read(), digest_of(key))
    except (OSError, FileFault):
        return None


def remember(content: bytes, *key: Any) -> None:
    # A container's user often has no home to write to.
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _path(key).parent.mkdir(exist_ok=True)
        write_atomically(_path(key), seal(content, digest_of(key)), durable=False)
