"""Local and remote files, with retries, a time-out, and errors that name their cause."""

import errno
import glob
import pkgutil
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from fsspec.utils import glob_translate

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.console import counted, say
from dist_ssl.errors import Failure, UserError
from dist_ssl.storage import local
from dist_ssl.storage.faults import (
    Absent,
    Expired,
    FileFault,
    Forbidden,
    RateLimited,
    Stalled,
    Transient,
    classify,
)
from dist_ssl.storage.locations import parent_of, without_query
from dist_ssl.storage.service import Entry, Service, Stream

T = TypeVar("T")
# By name, so that only the client that is needed is imported.
_SERVICES = {
    "http": "web:Web",
    "https": "web:Web",
    "hf": "hub:Hub",
    "s3": "buckets:S3",
    "gs": "buckets:Google",
    "gcs": "buckets:Google",
}
_RETRIES_IF_REFUSED = 2
_LONGEST_PAUSE = 30.0
# The hub's limits run for five minutes, and other nodes may use up the next five too.
_LONGEST_WAIT_FOR_A_LIMIT = 900.0


class Storage:
    """Reads files by path or URL. Threads may share one.

    It remembers the listings that it has seen. A pickled copy starts without them.
    """

    def __init__(self, settings: Data) -> None:
        self.settings = settings
        # The heartbeat: work goes on, and the next call may take `grace` seconds to come. It may
        # raise, to end the work.
        self.beat: Callable[..., None] = lambda grace=0.0: None
        self._services: dict[str, Service] = {}
        self._listings: dict[str, dict[str, Entry]] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.settings,)

    def retrying(
        self, url: str, attempt: Callable[[], T], *, optional: bool = False, verb: str = "read"
    ) -> T:
        """Call `attempt` until it succeeds, or its kind of fault has had all its tries.

        Raises FileFault if the file is absent, forbidden or damaged, and Failure otherwise. An
        `optional` file gets only one try if it is absent or forbidden.
        """
        tries, waited = 0, 0.0
        while True:
            self.beat(4 * self.settings.stall_seconds + _LONGEST_PAUSE)
            try:
                return attempt()
            except Failure:
                raise
            except Exception as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise Failure(f"This machine's disk is too full to {verb} {url}.") from None
                fault = classify(error)
            if isinstance(fault, RateLimited) and waited < _LONGEST_WAIT_FOR_A_LIMIT:
                pause = max(1.0, fault.seconds or min(waited, _LONGEST_PAUSE))
                pause = min(pause, _LONGEST_WAIT_FOR_A_LIMIT - waited)
                waited += pause
                say(f"Waiting {pause:.0f} s to {verb} {url}: {fault}.", any_rank=True)
            else:
                pause = min(0.5 * 2**tries, _LONGEST_PAUSE)
                tries += 1
                last_error = self._last_error(url, fault, tries, verb)
                if isinstance(fault, Forbidden | Expired):
                    # The next request looks for credentials again, even if this one is given up.
                    self._services.pop(_scheme(url), None)
                if tries > self._retries(url, fault, optional):
                    raise last_error
                if isinstance(fault, Stalled):
                    say(f"Trying {url} again: {fault}.", any_rank=True)
            self._pause(pause)

    def open(self, url: str) -> AbstractContextManager[Stream]:
        """One try, for use within `retrying`."""
        return self.service(url).open(url) if is_url(url) else local.open_file(url)

    def read_if_there(self, url: str) -> bytes | None:
        """None if the file is absent or forbidden. Many servers do not tell those apart."""

        def read() -> bytes:
            with self.open(url) as stream:
                return stream.read()

        try:
            self._from_listing(url)
            return self.retrying(url, read, optional=True)
        except (Absent, Forbidden):
            return None
        except FileFault as fault:
            raise UserError(f"{url} {fault}. Restore it or remove it.") from None

    def size_and_version(self, url: str) -> tuple[int | None, str | None]:
        """The version is None if the server does not say when a file changes."""
        if not is_url(url):
            status = self.retrying(url, lambda: local.status_of(url))
            return status.st_size, local.stamp(status)
        entry = self._from_listing(url) or self.retrying(url, lambda: self.service(url).stat(url))
        return entry.size, entry.version

    def is_listed(self, url: str) -> bool:
        """Whether `size_and_version` is known without a request."""
        return parent_of(url) in self._listings

    def glob(self, pattern: str, *, strict: bool = True) -> list[str]:
        """The files that match a URL, sorted. `strict` refuses a sub-folder that is forbidden."""
        bare = without_query(pattern)
        parts = bare.split("/")
        depth = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        if depth < 3:
            raise UserError(f"{pattern}: a host or bucket must be named in full.")
        matches = re.compile(glob_translate(bare)).match
        found = self._walk("/".join(parts[:depth]), parts[depth:], strict=strict, top=True)
        return sorted({url + pattern[len(bare) :] for url in found if matches(url)})

    def _walk(self, folder: str, parts: list[str], *, strict: bool, top: bool) -> Iterator[str]:
        """fsspec's own walk passes over the folders that it fails to list."""
        service = self.retrying(folder, lambda: self.service(folder))
        deep = service.lists_fully and (
            "**" in parts or (service.has_tight_quota and len(parts) > 1)
        )
        try:
            entries = self._entries(folder, deep=deep, optional=top)
        except FileFault as fault:
            may_skip = isinstance(fault, Absent) if top else not strict
            if may_skip:
                return
            raise UserError(f"{folder} {fault}. Check the path and your credentials.") from None
        for entry in entries:
            name = entry.url.removeprefix(f"{folder}/")
            if not entry.is_folder:
                yield entry.url
            elif deep or "/" in name or name in ("", ".", ".."):
                continue
            elif parts[0] == "**":
                yield from self._walk(entry.url, parts, strict=strict, top=False)
            elif parts[1:] and re.match(glob_translate(parts[0]), name):
                yield from self._walk(entry.url, parts[1:], strict=strict, top=False)

    def _entries(self, folder: str, *, deep: bool, optional: bool) -> list[Entry]:
        def attempt() -> list[Entry]:
            service = self.service(folder)
            entries = service.entries(folder, deep=deep)
            if service.lists_fully:
                listings: dict[str, dict[str, Entry]] = {folder: {}}
                for entry in entries:
                    if entry.url.startswith(f"{folder}/"):
                        listings.setdefault(parent_of(entry.url), {})[entry.url] = entry
                self._listings |= listings
            return entries

        if not deep and folder in self._listings:
            return list(self._listings[folder].values())
        return self.retrying(folder, attempt, optional=optional)

    def _from_listing(self, url: str) -> Entry | None:
        """A file's entry in its folder's listing. None if that is not listed, and need not be."""
        if not is_url(url):
            return None
        if self.retrying(url, lambda: self.service(url)).has_tight_quota:
            with self._lock:
                if not self.is_listed(url):
                    self._entries(parent_of(url), deep=False, optional=True)
        if not self.is_listed(url):
            return None
        if entry := self._listings[parent_of(url)].get(url):
            return entry
        raise Absent("is not there")

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.beat(1.0)
            time.sleep(min(left, 0.5))

    def _retries(self, url: str, fault: Exception, optional: bool) -> int:
        if not is_url(url) or (optional and isinstance(fault, Absent | Forbidden)):
            return 0
        if isinstance(fault, RateLimited):  # It has had its time to wait.
            return 0
        if isinstance(fault, Transient):
            return self.settings.retries
        return min(_RETRIES_IF_REFUSED, self.settings.retries)

    def _last_error(self, url: str, fault: Exception, tries: int, verb: str) -> Exception:
        """What to raise if this try was the last."""
        if isinstance(fault, Expired):
            return UserError(
                f"The credentials or signature for {url} have expired ({fault}). Renew them, "
                "then run the command again."
            )
        if isinstance(fault, Transient):
            what = "the server and the network" if is_url(url) else "its disk"
            return Failure(
                f"Could not {verb} {url} in {counted(tries, 'try', 'tries')}: {fault}. "
                f"Check {what}, then run the same command."
            )
        service = self._services.get(_scheme(url))
        if isinstance(fault, Forbidden) and service and service.anonymous:
            return Forbidden(f"{fault}, and no credentials were found")
        return fault

    def service(self, url: str) -> Service:
        scheme = _scheme(url)
        if scheme not in _SERVICES:
            raise UserError(f"{url}: use a local path, or an http, https, s3, gs or hf URL.")
        with self._lock:
            if not (service := self._services.get(scheme)):
                kind = pkgutil.resolve_name(f"dist_ssl.storage.{_SERVICES[scheme]}")
                # Weak, so that connections close as soon as this storage is dropped.
                owner = weakref.proxy(self)
                service = kind(self.settings.stall_seconds, lambda grace: owner.beat(grace))
                self._services[scheme] = service
            return service


def _scheme(url: str) -> str:
    return url.partition("://")[0]
