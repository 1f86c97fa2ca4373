"""The ranks of a job with their device and process groups."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dist_ssl.distributed import network
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.driver import check_no_gpu_is_idle
from dist_ssl.distributed.groups import Groups
from dist_ssl.distributed.link import GlooLink
from dist_ssl.distributed.processes.background import Background
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.distributed.processes.signals import StopRequest
from dist_ssl.errors import Failure, Stopped, UserError

T = TypeVar("T")
_FOR_EVER = timedelta(days=7)
_SECONDS_TO_ABORT = 5
# NCCL allows two communicators to work at once only if this orders their kernels.
_NCCL_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
# The store keeps the addresses of earlier calls, so each call has keys of its own.
_joins = count()
_stores: list[Any] = []


@dataclass
class World(Ranks):
    """A job's ranks, with this one's device and the process groups between them."""

    device: torch.device
    groups: Groups = field(default_factory=Groups, kw_only=True)
    timeout: timedelta = field(default=_FOR_EVER, kw_only=True)
    # True if work with collectives was called off, and some may be left half done.
    has_stray_work: bool = field(default=False, kw_only=True)

    def on_each(self, work: Callable[[], T], *, stop_after: float | None = 0.0) -> T:
        def on_own_device() -> T:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            return work()

        return super().on_each(on_own_device, stop_after=stop_after)

    def together(self, work: Callable[[], T]) -> T:
        """As `on_each`, for work with collectives that a rank may be very late for, as when it
        compiles. The votes go on meanwhile, and tell a slow rank from a dead one.
        """
        self.groups.set_timeout(_FOR_EVER)
        try:
            self.has_stray_work = True
            result = self.on_each(work)
            self.has_stray_work = False
            return result
        finally:
            self.groups.set_timeout(self.timeout)

    def first_message(self, own: str | None) -> str | None:
        """That of the lowest rank which has one. A collective that may run beside the votes."""
        if self.size == 1:
            return own
        first = torch.tensor([self.rank if own else self.size], device="cpu")
        dist.all_reduce(first, dist.ReduceOp.MIN, group=self.groups.host)
        if int(first) == self.size:
            return None
        box = [own]
        dist.broadcast_object_list(box, src=int(first), group=self.groups.host)
        return box[0]

    def explain(self, error: BaseException) -> BaseException:
        """A failed collective in plain words. Other errors stay as they are."""
        if isinstance(error, Failure) or not is_lost_contact(error):
            return error
        if self.stop.signal_number:
            return Stopped(self.stop.signal_number)
        return Failure(
            "Another rank has died, or did not answer within train.timeout. Run the same command "
            f"to resume. ({str(error).splitlines()[0][-200:]})"
        )

    def shares(self, total: int) -> Shares:
        return Shares(tuple(len(self.share(total, rank)) for rank in range(self.size)), self.rank)


@contextmanager
def joining(timeout: float, stop: StopRequest | None = None) -> Iterator[World]:
    """This process as a rank of the caller's process group, else of torchrun's job, else alone.

    A collective. What it makes or sets is undone at the end.
    """
    borrowed = dist.is_initialized()
    rank = dist.get_rank() if borrowed else int(os.environ.get("RANK", 0))
    size = dist.get_world_size() if borrowed else int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size if borrowed else 1))
    local_rank = int(os.environ.get("LOCAL_RANK", rank % local_size))
    world = World(
        _own_device(local_rank, local_size),
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        stop=stop or StopRequest(),
        timeout=timedelta(seconds=timeout),
    )
    with ExitStack() as stack:
        if world.device.type == "cuda":
            stack.enter_context(torch.cuda.device(world.device))
        try:
            if size > 1:
                stack.enter_context(_connected(world, borrowed))
            yield world
        except RuntimeError as error:
            if (meaning := world.explain(error)) is error:
                raise
            raise meaning from None


@contextmanager
def _connected(world: World, borrowed: bool) -> Iterator[None]:
    on_gpu = world.device.type == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    # A caller's NCCL has read its environment already.
    is_ordered = os.environ.get(_NCCL_ORDER, "0" if borrowed else "1") == "1"
    with ExitStack() as stack:
        stack.enter_context(network.many_open_files())
        if not on_gpu:
            stack.enter_context(network.threads_finishing_their_turn())
        store = None if borrowed else dist.PrefixStore(str(next(_joins)), _store(world.timeout))
        stack.enter_context(
            network.default_environment(
                GLOO_SOCKET_IFNAME=network.interface_to_rendezvous(
                    lambda own: _of_last_rank(own, store, world)
                ),
                # Else each of gloo's groups opens a socket to every rank.
                TORCH_GLOO_LAZY_INIT="1",
                **{_NCCL_ORDER: "1" if on_gpu and is_ordered else None},
            )
        )
        if store is not None:
            dist.init_process_group(
                backend,
                store=store,
                rank=world.rank,
                world_size=world.size,
                timeout=world.timeout,
                device_id=world.device if on_gpu else None,
            )
        groups, new_group = world.groups, partial(dist.new_group, timeout=world.timeout)
        votes, groups.host = new_group(backend="gloo"), new_group(backend="gloo")
        # A caller's group keeps its own backend and time-out.
        groups.device = new_group(backend=backend) if borrowed else dist.group.WORLD
        can_overlap = is_ordered or not on_gpu
        groups.batch_norm = new_group(backend=backend) if can_overlap else groups.device
        world.link = GlooLink(votes)
        try:
            # Connections are made on first use, under a time-out that cannot be lifted later.
            for group in groups.all():
                device = "cpu" if group is groups.host else world.device
                dist.all_reduce(torch.zeros(1, device=device), group=group)
            groups.set_timeout(world.timeout)
            with _as_default(groups.device):
                yield
        except RuntimeError as error:
            if on_gpu and is_lost_contact(error):
                _abort_collectives(groups.device, groups.batch_norm)
            raise
        except Failure as fault:
            if fault.shared:
                _leave(world, [votes, *groups.all()], borrowed)
            raise
        else:
            _leave(world, [votes, *groups.all()], borrowed)
        finally:
            groups.release()


@contextmanager
def _as_default(group: Any) -> Iterator[None]:
    """The losses take the default group, and must share DDP's: NCCL may not order two."""
    before, dist.group.WORLD = dist.group.WORLD, group
    try:
        yield
    finally:
        dist.group.WORLD = before


def _store(timeout: timedelta) -> Any:
    """One for the life of the process: a rank could reach the last call's server as it closes."""
    if not _stores:
        store = next(dist.rendezvous("env://", timeout=timeout))[0]
        _stores.append(dist.PrefixStore("dist-ssl", store))
    _stores[0].set_timeout(timeout)
    return _stores[0]


def _leave(world: World, own_groups: list[Any], borrowed: bool) -> None:
    """Only if the ranks are in step: closing a group waits for its collectives."""
    # A rank that ends early looks like one that died.
    with suppress(RuntimeError):
        in_step = not any(world.gather(world.has_stray_work))
        world.link = None
        if in_step:
            for group in own_groups if borrowed else [None]:
                dist.destroy_process_group(group)


def _abort_collectives(*nccl_groups: Any) -> None:
    """Else a kernel that waits for the lost rank keeps this process from ending."""
    for group in dict.fromkeys(nccl_groups):
        # On a thread, since it may itself wait for a graph that holds the group.
        wait([Background(group.abort)], _SECONDS_TO_ABORT)


def _of_last_rank(own: str, store: Any, world: World) -> str:
    if store is None:
        box = [own]
        on_gpu = world.device if dist.get_backend() == "nccl" else None
        dist.broadcast_object_list(box, src=world.size - 1, device=on_gpu)
        return box[0]
    if world.rank == world.size - 1:
        store.set("rendezvous", own)
    return store.get("rendezvous").decode()


def is_lost_contact(error: BaseException) -> bool:
    """gloo's errors name its source files, but for those of a wait beside one that timed out."""
    return (
        isinstance(error, dist.DistError) or "gloo/" in str(error) or "pair closure" in str(error)
    )


def _own_device(local_rank: int, local_size: int) -> torch.device:
    if not torch.cuda.is_available():
        check_no_gpu_is_idle()
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise UserError(
            f"{local_size} ranks were started on a node with {torch.cuda.device_count()} GPUs. "
            "Use --nproc-per-node=gpu, or CUDA_VISIBLE_DEVICES= to run on CPU."
        )
    return torch.device("cuda", local_rank if local_size > 1 else torch.cuda.current_device())
