"""One writer at a time for a folder in a bucket.

Many stores lack conditional writes, so this needs only that a listing shows every finished write.
A claimant writes an object of its own and then lists: of two at once, at least one sees the other,
and steps back. One that finds a holder writes a knock, and takes over if no answer comes. The
holder lists every few seconds, and changes nothing unless its last listing is too recent for an
unseen knock to have run out. So an undisturbed holder writes nothing to stay one.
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

_SECONDS_BETWEEN_RENEWALS = 3.0
_SILENCE_OF_THE_DEAD = 15.0
# The rest of that silence is left for a request that is on its way.
_SECONDS_THAT_A_RENEWAL_COVERS = 10.0
_SECONDS_BETWEEN_LOOKS, _LONGEST_WATCH = 0.5, 300.0
# A holder's turn and name. Its answer is a second object, since some servers lose one whose
# overwriting is cut short.
_HOLDER = re.compile(r"(\d+)-[0-9a-f]{32}(\.beat)?")
_KNOCK = ".knock"


class Lease:
    """While it is held, `bucket` changes nothing without it. Its objects are in `folder`.

    `hasty` is the same bucket, with requests that are not tried again.
    """

    def __init__(self, bucket: Store, hasty: Store, folder: str) -> None:
        # On the lease's thread.
        self.after_each_renewal: Callable[[Store], None] = lambda _: None
        self.is_lost = False
        self._guarded, self.hasty_bucket = bucket, hasty
        self._patient, self._hasty = bucket.under(folder), hasty.under(folder)
        self._name, self._safe_until = "", 0.0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        while not self._claim():
            time.sleep(random.SystemRandom().uniform(0, 2 * _SECONDS_BETWEEN_LOOKS))
        self._guarded.check_lease = self.check
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        with suppress(Failure):  # The next holder only waits longer.
            own = [name for name in self._hasty.list() if name.startswith(self._name)]
            self._hasty.remove(*reversed(own))

    @property
    def is_fresh(self) -> bool:
        # Not the monotonic clock, which stands still while a machine is suspended.
        return time.time() < self._safe_until

    def check(self) -> None:
        if self.is_lost or self._ended.is_set():
            raise TakenOver(self._guarded.location)
        if not self.is_fresh:
            self._renew(self._patient)

    def _records(self) -> dict[str, bytes]:
        names = filter(_HOLDER.fullmatch, self._patient.list())
        found = {name: self._patient.get(name) for name in names}
        return {name: record for name, record in found.items() if record is not None}

    def _claim(self) -> bool:
        seen = self._records()
        if all(has_ended(_about(record)) for record in seen.values()):
            return self._take_over(seen)
        say(
            f"Another launch has held {self._guarded}. Waiting up to {_SILENCE_OF_THE_DEAD:g} s "
            "to see whether it is alive."
        )
        knock = uuid.uuid4().hex + _KNOCK
        self._patient.put(knock, b"")
        try:
            return self._stay_silent(seen) and self._take_over(seen)
        finally:
            self._patient.remove(knock)

    def _stay_silent(self, seen: dict[str, bytes]) -> bool:
        """False if the holders change meanwhile. Clocks differ, so only watching can tell."""
        since = started = time.monotonic()
        while time.monotonic() < since + _SILENCE_OF_THE_DEAD:
            if since > started + _LONGEST_WATCH:
                raise Failure(f"{self._guarded} answers too slowly to tell whether it is in use.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            asked, now = time.monotonic(), self._records()
            for name, record in now.items() - seen.items():
                if name.endswith(".beat"):
                    raise InUse(self._guarded.location, _about(record))
            if now != seen:
                return False
            # While the bucket is down for us, it may be for the holder too.
            if time.monotonic() > asked + _SECONDS_BETWEEN_RENEWALS:
                since = time.monotonic()
        return True

    def _take_over(self, dead: dict[str, bytes]) -> bool:
        turn = max(map(_turn, dead), default=0) + 1
        self._name, started = f"{turn:06d}-{uuid.uuid4().hex}", time.time()
        self._patient.put(self._name, _new_record())
        others = {name: record for name, record in self._records().items() if name != self._name}
        if not others.items() <= dead.items():
            self._patient.remove(self._name)
            return False
        self._patient.remove(*others)
        self._safe_until = started + _SECONDS_THAT_A_RENEWAL_COVERS
        return True

    def _renew(self, folder: Store) -> None:
        # A claimant that meets an answer steps back, which takes it a moment.
        for _ in range(5):
            started, names = time.time(), folder.list()
            if self._name not in names:  # Whoever takes over removes it.
                break
            knocks = [name for name in names if name.endswith(_KNOCK)]
            if knocks or self._is_passed(names):
                folder.put(f"{self._name}.beat", _new_record())
                folder.remove(*knocks)
                names = folder.list()
            if self._name in names and not self._is_passed(names):
                self._safe_until = started + _SECONDS_THAT_A_RENEWAL_COVERS
                return
            self._safe_until = 0
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.is_lost = True
        raise TakenOver(self._guarded.location)

    def _is_passed(self, names: dict[str, int]) -> bool:
        return any(_turn(name) > _turn(self._name) for name in filter(_HOLDER.fullmatch, names))

    def _keep_renewing(self) -> None:
        while not (self._ended.wait(_SECONDS_BETWEEN_RENEWALS) or self.is_lost):
            with suppress(Failure):
                self._renew(self._hasty)
                self.after_each_renewal(self.hasty_bucket)


def _new_record() -> str:
    return json.dumps({"host": socket.gethostname(), **this_process(), "beat": uuid.uuid4().hex})


def _turn(name: str) -> int:
    return int(name.partition("-")[0])


def _about(record: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        return json.loads(record)
    return {}
