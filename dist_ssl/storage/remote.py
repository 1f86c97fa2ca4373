"""Local and remote files through fsspec, with retries and a time-out."""

import importlib.util
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import fsspec

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.errors import Failure, UserError, missing_extra
from dist_ssl.storage.locations import ShardFault, is_http, without_query

T = TypeVar("T")
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "generation", "blob_id", "Content-MD5")
_RETRIES_OF_A_REFUSAL = 2
_LONGEST_PAUSE = 30.0

# Their log lines can quote a URL with its token, and we report their errors ourselves.
logging.getLogger("aiohttp").setLevel(logging.CRITICAL)


class Absent(ShardFault):
    """The file is not there, or not for us."""


def _no_beat(grace: float = 0.0) -> None:
    pass


@dataclass
class Storage:
    settings: Data
    # Says that work goes on, and may be silent for `grace` more seconds.
    beat: Callable[..., None] = field(default=_no_beat)

    def retrying(self, url: str, attempt: Callable[[], T], *, optional: bool = False) -> T:
        """Raises ShardFault if the file is refused or damaged, Failure if it is out of reach."""
        tries = 0
        while True:
            self.beat(4 * self.settings.stall_seconds + _LONGEST_PAUSE)
            try:
                return attempt()
            except Failure:
                raise
            except Exception as error:
                fault = _as_lasting_fault(error)
                hopeless = not is_url(url) or (optional and isinstance(fault, Absent))
                if fault and (hopeless or tries >= _RETRIES_OF_A_REFUSAL):
                    raise fault from None
                if hopeless or tries >= self.settings.retries:
                    cause = error.__cause__ or error
                    raise Failure(
                        f"Could not read {url} in {tries + 1} tries: {type(cause).__name__} "
                        f"{cause}. Check the server and the network, then run the same command."
                    ) from None
            time.sleep(min(0.5 * 2**tries, _LONGEST_PAUSE))
            tries += 1

    def read_if_there(self, url: str) -> bytes | None:
        system, path = self._locate(url)
        try:
            return self.retrying(url, lambda: system.cat_file(path), optional=True)
        except Absent:
            return None

    def size_and_version(self, url: str) -> tuple[int | None, str | None]:
        """The version is None if the server does not say when a file changes."""
        system, path = self._locate(url)
        info = self.retrying(url, lambda: system.info(path))
        marks = [str(info[name]) for name in _VERSION_FIELDS if info.get(name)]
        return info.get("size"), "-".join([str(info.get("size")), *marks]) if marks else None

    def glob(self, pattern: str) -> list[str]:
        system, path = self._locate(pattern)
        try:
            found = self.retrying(pattern, lambda: system.glob(without_query(path)))
        except Absent as fault:
            raise UserError(f"{pattern} {fault}. Check the path and your credentials.") from None
        if is_http(pattern):
            query = pattern[len(without_query(pattern)) :]
            return sorted(name + query for name in found)
        scheme = pattern.partition("://")[0] + "://" if is_url(pattern) else ""
        return sorted(scheme + name for name in found)

    def download(self, url: str, sink: Any) -> None:
        """One try, from the start, so that the server need not support ranges."""
        system, path = self._locate(url)
        if is_http(url):
            system.get_file(path, sink)
            return
        with system.open(path, "rb") as source:
            shutil.copyfileobj(source, sink, 16 * 2**20)

    def _locate(self, url: str) -> tuple[Any, str]:
        scheme, _, path = url.partition("://") if is_url(url) else ("file", "", url)
        seconds = self.settings.stall_seconds
        if scheme in _EXTRAS and importlib.util.find_spec(_EXTRAS[scheme][0]) is None:
            raise missing_extra(f"Reading {scheme}://", _EXTRAS[scheme][1])
        options: dict[str, Any] = {}
        if is_http(url):
            from aiohttp import ClientTimeout

            limits = ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
            # A signed URL must go out letter for letter.
            path, options = url, {"encoded": "?" in url}
            options["client_kwargs"] = {"timeout": limits, "trust_env": True}
        elif scheme == "s3":
            options = {"config_kwargs": {"connect_timeout": seconds, "read_timeout": seconds}}
        elif scheme in ("gs", "gcs"):
            options = {"requests_timeout": 4 * seconds}
        elif scheme not in ("file", "hf"):
            raise UserError(f"{url}: use a local path, or http(s)://, s3://, gs:// or hf://.")
        return fsspec.filesystem(scheme, **options), path


def _as_lasting_fault(error: BaseException) -> ShardFault | None:
    if isinstance(error, ShardFault):
        return error
    # fsspec reports any failed HTTP look-up as a missing file, with the truth as its cause.
    cause = error.__cause__
    if (
        isinstance(error, FileNotFoundError)
        and cause
        and type(cause).__module__.startswith(("aiohttp", "asyncio", "builtins"))
    ):
        error = cause
    status = getattr(error, "status", None)
    if status in (404, 410) or isinstance(error, FileNotFoundError | NotADirectoryError):
        return Absent("is not there" + (f" (HTTP {status})" if status else ""))
    if status in (400, 401, 403) or isinstance(error, PermissionError):
        return Absent(f"may not be read ({f'HTTP {status}' if status else error})")
    if type(error).__name__ == "NoCredentialsError":
        return Absent("may not be read: no credentials were found")
    return None
