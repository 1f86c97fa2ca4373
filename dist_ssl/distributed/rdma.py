"""Whether NCCL can use a node's InfiniBand or RoCE adapters. If not, it silently uses TCP."""

import ctypes
import os
import resource
from pathlib import Path

ADAPTERS = Path("/sys/class/infiniband")
DEVICES = Path("/dev/infiniband")
VERBS_LIBRARY = "libibverbs.so.1"
_LITTLE_LOCKED_MEMORY = 2**30


def active_adapters() -> list[str]:
    states = ADAPTERS.glob("*/ports/*/state")
    return sorted({path.parents[2].name for path in states if "ACTIVE" in path.read_text()})


def obstacle() -> str | None:
    """The first thing that is missing, with its fix."""
    if not any(os.access(path, os.R_OK | os.W_OK) for path in DEVICES.glob("uverbs*")):
        return (
            f"No device in {DEVICES} can be opened. Use docker run --device {DEVICES}, or ask for "
            "the resource of Kubernetes' RDMA device plugin."
        )
    if not count_verbs_devices():
        return "The verbs libraries are missing. Install libibverbs1 and ibverbs-providers."
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and limit < _LITTLE_LOCKED_MEMORY:
        return (
            f"Only {limit // 1024:,} KiB of memory may be locked. Use ulimit -l unlimited, docker "
            "run --ulimit memlock=-1, or LimitMEMLOCK=infinity for containerd or slurmd."
        )
    return None


def count_verbs_devices() -> int:
    """As NCCL looks for them. The library lists only adapters whose provider is installed."""
    try:
        verbs = ctypes.CDLL(VERBS_LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value
