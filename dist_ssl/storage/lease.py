"""One writer at a time for a folder in a bucket.

Many stores lack conditional writes, so this needs only that a listing shows every finished write.

- To take the lease, a launch writes a record of its own and then lists the records. Of two that do
  so at once, at least one sees the other and steps back.
- A launch that finds a holder writes a `.knock` file. The holder answers with a `.beat` file. If no
  answer comes, the launch takes over.
- The holder renews the lease by listing every few seconds. It writes to the bucket only while its
  last listing is so recent that no unseen knock can have timed out.
"""

import json
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from dist_ssl.console import say
from dist_ssl.distributed.processes.machine import has_ended, this_process
from dist_ssl.errors import Failure, InUse, TakenOver
from dist_ssl.storage.store import Store

_RENEWAL_SECONDS = 3.0
_TAKEOVER_SECONDS = 15.0
# How long a renewal lasts. The rest of the time to a takeover is for requests under way.
_VALID_SECONDS = 10.0
_POLL_SECONDS, _LONGEST_WATCH = 0.5, 300.0
# A holder's generation and ID. Its answer is a second object, since some servers lose one whose
# overwriting is cut short.
_HOLDER = re.compile(r"(\d+)-[0-9a-f]{32}(\.beat)?")
_KNOCK = ".knock"


class Lease:
    """From its start, `bucket` refuses changes unless the lease is held. Its files are in `folder`.

    `without_retries` is the same bucket, with one try for each request.
    """

    def __init__(self, bucket: Store, without_retries: Store, folder: str) -> None:
        # Called on the lease's thread.
        self.after_each_renewal: Callable[[Store], None] = lambda _: None
        self.is_lost = False
        self._guarded, self.without_retries = bucket, without_retries
        self._folder, self._folder_once = bucket.under(folder), without_retries.under(folder)
        self._name, self._safe_until = "", 0.0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        while not self._claim():
            time.sleep(random.SystemRandom().uniform(0, 2 * _POLL_SECONDS))
        self._guarded.check_lease = self.check
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        with suppress(Failure):  # The next holder only waits longer.
            own = [name for name in self._folder_once.list() if name.startswith(self._name)]
            self._folder_once.remove(*reversed(own))

    @property
    def is_fresh(self) -> bool:
        # Not the monotonic clock, which stands still while a machine is suspended.
        return time.time() < self._safe_until

    def check(self) -> None:
        if self.is_lost or self._ended.is_set():
            raise TakenOver(self._guarded.location)
        if not self.is_fresh:
            self._renew(self._folder)

    def _records(self) -> dict[str, bytes]:
        names = filter(_HOLDER.fullmatch, self._folder.list())
        found = {name: self._folder.get(name) for name in names}
        return {name: record for name, record in found.items() if record is not None}

    def _claim(self) -> bool:
        seen = self._records()
        if all(has_ended(_holder_of(record)) for record in seen.values()):
            return self._take_over(seen)
        say(
            f"Another launch has held {self._guarded}. Waiting up to {_TAKEOVER_SECONDS:g} s "
            "to see whether it is alive."
        )
        knock = uuid.uuid4().hex + _KNOCK
        self._folder.put(knock, b"")
        try:
            return self._holders_are_silent(seen) and self._take_over(seen)
        finally:
            self._folder.remove(knock)

    def _holders_are_silent(self, seen: dict[str, bytes]) -> bool:
        """Watch the records, and return False if they change. Their dates cannot be trusted."""
        since = started = time.monotonic()
        while time.monotonic() < since + _TAKEOVER_SECONDS:
            if since > started + _LONGEST_WATCH:
                raise Failure(f"{self._guarded} answers too slowly to tell whether it is in use.")
            time.sleep(_POLL_SECONDS)
            asked, now = time.monotonic(), self._records()
            for name, record in now.items() - seen.items():
                if name.endswith(".beat"):
                    raise InUse(self._guarded.location, _holder_of(record))
            if now != seen:
                return False
            # While the bucket is down for us, it may be for the holder too.
            if time.monotonic() > asked + _RENEWAL_SECONDS:
                since = time.monotonic()
        return True

    def _take_over(self, dead: dict[str, bytes]) -> bool:
        generation = max(map(_generation, dead), default=0) + 1
        self._name, started = f"{generation:06d}-{uuid.uuid4().hex}", time.time()
        self._folder.put(self._name, _new_record())
        others = {name: record for name, record in self._records().items() if name != self._name}
        if not others.items() <= dead.items():
            self._folder.remove(self._name)
            return False
        self._folder.remove(*others)
        self._safe_until = started + _VALID_SECONDS
        return True

    def _renew(self, folder: Store) -> None:
        # A launch that sees our answer steps back, which takes it a moment.
        for _ in range(5):
            started, names = time.time(), folder.list()
            if self._name not in names:  # Whoever takes over removes our record.
                break
            knocks = [name for name in names if name.endswith(_KNOCK)]
            if knocks or self._is_superseded(names):
                folder.put(f"{self._name}.beat", _new_record())
                folder.remove(*knocks)
                names = folder.list()
            if self._name in names and not self._is_superseded(names):
                self._safe_until = started + _VALID_SECONDS
                return
            self._safe_until = 0
            time.sleep(_POLL_SECONDS)
        self.is_lost = True
        raise TakenOver(self._guarded.location)

    def _is_superseded(self, names: dict[str, int]) -> bool:
        holders = filter(_HOLDER.fullmatch, names)
        return any(_generation(name) > _generation(self._name) for name in holders)

    def _keep_renewing(self) -> None:
        while not (self._ended.wait(_RENEWAL_SECONDS) or self.is_lost):
            with suppress(Failure):
                self._renew(self._folder_once)
                self.after_each_renewal(self.without_retries)


def _new_record() -> str:
    return json.dumps({"host": socket.gethostname(), **this_process(), "beat": uuid.uuid4().hex})


def _generation(name: str) -> int:
    return int(name.partition("-")[0])


def _holder_of(record: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        return json.loads(record)
    return {}
