"""The ranks of a job, and how they agree to go on, to stop or to fail."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dist_ssl.distributed.collectives import groups
from dist_ssl.errors import Failure, Stopped, UserError, as_failure
from dist_ssl.processes.signals import stop_request

T = TypeVar("T")
_SECONDS_BETWEEN_VOTES = 0.2


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a thread that does not keep a stopping process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@dataclass
class World:
    """This rank's place in the job. A single process is a world of one.

    Every method but `share` is a collective on the host, and reads nothing from the device.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # Faults of this rank that wait for the next vote.
    faults: list[BaseException] = field(default_factory=list)
    # What is put in the outbox is in every rank's inbox after the next vote.
    outbox: list[Any] = field(default_factory=list)
    inbox: list[Any] = field(default_factory=list)

    @classmethod
    def join(cls, timeout: float) -> "World":
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        device = _own_device(local_rank, local_size)
        if size > 1:
            limit = timedelta(seconds=timeout)
            if device.type == "cuda":
                dist.init_process_group("nccl", timeout=limit, device_id=device)
            else:
                _let_threads_finish_their_turn()
                dist.init_process_group("gloo", timeout=limit)
            groups.host = dist.new_group(backend="gloo", timeout=limit)
            groups.batch_norm = dist.new_group(timeout=limit)
        return cls(device, rank, size, local_rank, local_size)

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
        stops = stop_after is not None and stop_request.older_than(stop_after)
        ballot = [bool(self.faults), stop_request.signal_number * stops, bool(self.outbox), *flags]
        if self.size > 1:
            tally = torch.tensor(ballot, dtype=torch.int64, device="cpu")
            dist.all_reduce(tally, dist.ReduceOp.MAX, group=groups.host)
            ballot = tally.tolist()
        if ballot[2]:
            self.inbox += [item for items in self.gather(self.outbox) for item in items]
            self.outbox.clear()
        if ballot[0]:
            own = as_failure(self.faults[0]) if self.faults else None
            self.faults.clear()
            fault = next(fault for fault in self.gather(own) if fault)
        elif ballot[1]:
            fault = Stopped(ballot[1])
        else:
            return [bool(flag) for flag in ballot[3:]]
        raise fault.on_all_ranks()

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
        """Run slow or fallible `work`, which must hold no collective, on every rank."""

        def on_own_device() -> T:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            return work()

        return self.wait_for(in_background(on_own_device), stop_after=stop_after)

    def on_first(self, work: Callable[[], T], *, stop_after: float | None = 0.0) -> T:
        """As `on_each`, but the first rank alone works, and all get its result."""
        result = self.on_each(work if self.is_first else lambda: None, stop_after=stop_after)
        box: list[Any] = [result]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=groups.host)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's Python object, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=groups.host)
        return values

    def leave(self) -> None:
        """Wait for the others, since a rank that ends early looks like one that died."""
        if self.size > 1:
            with suppress(RuntimeError):
                dist.barrier(group=groups.host)


def finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def lost_contact(error: BaseException) -> Failure | None:
    """The plain meaning of a failed collective, if `error` is one."""
    if not (isinstance(error, dist.DistError) or "gloo/" in str(error)):
        return None
    return Failure(
        "Another rank has died, or did not answer within train.timeout. Run the same command to "
        f"resume. ({str(error).splitlines()[0][-200:]})"
    )


def _let_threads_finish_their_turn() -> None:
    """When all cores are busy, gloo's socket thread wakes, pushes aside the thread whose lock it
    needs, and spins. Without such pre-emption a small collective is about four times as fast.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _own_device(local_rank: int, local_size: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise UserError(
            f"{local_size} ranks were started on a node with {torch.cuda.device_count()} GPUs. "
            "Use --nproc-per-node=gpu, or CUDA_VISIBLE_DEVICES= to run on CPU."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
