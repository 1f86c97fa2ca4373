"""One rank's collectives in a step of SimCLR with ResNet-50, on torch's fake process group."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.inputs import Inputs
from dist_ssl.distributed.collectives import groups
from dist_ssl.distributed.world import World
from tests.rigs.jobs import on_ranks
from tests.rigs.steps import bare_step, random_batch

IMAGES_PER_RANK = 64


class Counting(TorchDispatchMode):
    """Bytes are those of each collective's result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = next(it for it in args if isinstance(it, torch.ScriptObject))
            name = dist.ProcessGroup.unbox(group).group_desc
            if name == "default_pg":
                name = "loss" if "gather" in str(function) else "gradients"
            self.calls[name] += 1
            self.bytes[name] += sum(it.nbytes for it in tree_leaves(args[0]))
        return function(*args, **(kwargs or {}))


def _reduce_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook needs a result that the fake group does not give."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _count(alone: World, ranks: int) -> str:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    groups.host, groups.batch_norm = (
        dist.new_group(group_desc=it) for it in ("host", "batch norm")
    )
    world = World(alone.device, 0, ranks)
    # The size of the images has no bearing on what is sent.
    step = bare_step(
        world,
        f"train.batch_size={IMAGES_PER_RANK * ranks}",
        "views.size=32",
        config="imagenet/simclr",
    )
    for wrapper in (step._reducing_encoder, step._reducing_method):
        wrapper.register_comm_hook(None, _reduce_bucket)
    with Counting() as counted:
        world.vote()
        step(random_batch(step))
    parts = (
        f"{name} {calls} x, {counted.bytes[name] / 1e6:.3g} MB"
        for name, calls in sorted(counted.calls.items())
    )
    return f"{ranks} ranks: {'; '.join(parts)}"


def run(inputs: Inputs) -> None:
    for ranks in (8, 64, 1024):
        print(*on_ranks(1, _count, ranks), flush=True)
