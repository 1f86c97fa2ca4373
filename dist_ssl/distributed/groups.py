"""The process groups of a job."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# NCCL aborts the process at its time-out, so the ranks' own watch must come first.
_NCCL_MARGIN = timedelta(seconds=30)


@dataclass
class Groups:
    """Each is None for a single rank, and once the job has ended."""

    # For gradients, losses and weights. It is torch's default group while the job runs.
    device: Any = None
    # Batch norm's many small reductions must not queue behind DDP's large ones.
    batch_norm: Any = None
    # gloo, for values that live on the host: exchanging them never waits for a GPU.
    host: Any = None

    def all(self) -> list[Any]:
        return list(filter(None, dict.fromkeys([self.device, self.batch_norm, self.host])))

    def set_timeout(self, timeout: timedelta) -> None:
        # The call was made public in torch 2.14.
        of_group = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        for group in self.all():
            is_nccl = dist.get_backend(group) == "nccl"
            of_group(timeout + _NCCL_MARGIN if is_nccl else timeout, group)

    def release(self) -> None:
        """Else a network that outlives the job would keep the groups and their threads alive."""
        self.device = self.batch_norm = self.host = None
