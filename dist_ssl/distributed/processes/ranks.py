"""The ranks of a job, and how they agree to go on, to stop or to fail."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar

from dist_ssl.distributed.processes.background import Background, finished
from dist_ssl.distributed.processes.signals import StopRequest
from dist_ssl.errors import Failure, Stopped, as_failure

T = TypeVar("T")
_SECONDS_BETWEEN_VOTES = 0.2


class Link(Protocol):
    """Collectives on the host."""

    def greatest(self, values: list[int], channel: int = 0) -> list[int]: ...
    def gather(self, value: T) -> list[T]: ...
    def broadcast(self, value: T) -> T: ...


@dataclass(kw_only=True)
class Ranks:
    """This rank's place in the job. A single process is a job of one, with no `link`.

    The methods from `vote` to `gather` are collectives, and read nothing from the device.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    link: Link | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    # Faults of this rank that wait for the next vote.
    faults: list[BaseException] = field(default_factory=list)
    _channels: "count[int]" = field(default_factory=lambda: count(1))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's contiguous part of `count` items. Parts differ by one at most."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.size), -(-count * (rank + 1) // self.size))

    def vote(self, *flags: bool, stop_after: float | None = 0.0) -> list[bool]:
        """Return, for each flag, whether any rank raised it.

        Raises on all ranks if one has a fault, or a stop signal at least `stop_after` seconds old.
        """
        stops = stop_after is not None and self.stop.older_than(stop_after)
        ballot = [bool(self.faults), self.stop.signal_number if stops else 0, *flags]
        failed, signal_number, *raised = self.link.greatest(ballot) if self.link else ballot
        if failed:
            own = as_failure(self.faults[0]) if self.faults else None
            self.faults.clear()
            first = next(fault for fault in self.gather(own) if fault)
            # The rank's own keeps its cause, which no other process needs.
            raise (own if self.is_first and own else first).on_all_ranks()
        if signal_number:
            raise Stopped(signal_number).on_all_ranks()
        return [bool(flag) for flag in raised]

    def wait_for(
        self,
        future: Future[T],
        *,
        stop_after: float | None = 0.0,
        check: Callable[[], None] = lambda: None,
    ) -> T:
        """Wait until every rank's future is done. Votes go on, so no time-out runs down.

        `check` may raise a Failure to end the wait.
        """
        while True:
            done = bool(wait([future], _SECONDS_BETWEEN_VOTES).done)
            if done and (error := future.exception()):
                self.faults.append(error)
            try:
                check()
            except Failure as fault:
                self.faults.append(fault)
            if not self.vote(not done, stop_after=stop_after)[0]:
                return future.result()

    def on_each(self, work: Callable[[], T], *, stop_after: float | None = 0.0) -> T:
        """Run slow or fallible `work`, which must not vote, on every rank."""
        running = Background(work)
        try:
            return self.wait_for(running, stop_after=stop_after)
        finally:
            running.end()

    def on_first(self, work: Callable[[], T], *, stop_after: float | None = 0.0) -> T:
        """As `on_each`, but the first rank alone works, and all get its result."""
        result: Any = self.on_each(work if self.is_first else lambda: None, stop_after=stop_after)
        return self.link.broadcast(result) if self.link else result

    def gather(self, value: T) -> list[T]:
        """Every rank's Python object, in rank order."""
        return self.link.gather(value) if self.link else [value]

    def new_channel(self) -> int:
        """For calls of the link beside the votes. All ranks must take theirs in the same order."""
        return next(self._channels)

    def early_vote(self) -> "EarlyVote":
        return EarlyVote(self.link, self.new_channel())


class EarlyVote:
    """A vote that is cast in one turn and counted in the next, so that nobody waits for it."""

    def __init__(self, link: Link | None, channel: int) -> None:
        self._link, self._channel = link, channel
        self._tally: Future[list[int]] = finished([True])

    def cast(self, trouble: bool) -> None:
        """A collective that returns at once."""
        if link := self._link:
            self._tally = Background(lambda: link.greatest([trouble], self._channel))

    def saw_trouble(self) -> bool:
        """On any rank, at the last `cast`. Always true for a single rank, whose votes are free."""
        return bool(self._tally.result()[0])
