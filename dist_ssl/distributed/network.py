"""Settings that let the ranks reach each other on clusters as they come."""

import os
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def default_environment(**values: str | None) -> Iterator[None]:
    """Set, for the block, those variables that the user has not."""
    added = {name: value for name, value in values.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def many_open_files() -> Iterator[None]:
    """The first rank needs a socket for every other, and the usual soft limit is 1,024."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a hard limit that is not the real one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def threads_finishing_their_turn() -> Iterator[None]:
    """When all cores are busy, gloo's socket thread wakes, pushes aside the thread whose lock it
    needs, and spins. Without such pre-emption a small collective is about four times as fast.
    """
    before = None
    with suppress(AttributeError, OSError):
        policy = os.sched_getscheduler(0), os.sched_getparam(0)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        before = policy
    try:
        yield
    finally:
        if before:
            os.sched_setscheduler(0, *before)


def interface_to_rendezvous(of_last_rank: Callable[[str], str]) -> str | None:
    """The name of the interface by which this node reaches `MASTER_ADDR`.

    gloo would take the host name's address, which Debian and Ubuntu map to 127.0.1.1. On the
    rendezvous's own node `MASTER_ADDR` may be that too, so all use the address that the last rank
    finds: `of_last_rank` is given this rank's, and returns that one.
    """
    own = ""
    with suppress(KeyError, OSError):
        found = socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)
        own = str(min(found, key=lambda address: address[0] != socket.AF_INET)[4][0])
    if not (address := of_last_rank(own)):
        return None
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Chooses the route, and sends nothing.
        source = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == source for address in addresses):
                return name
    return None
