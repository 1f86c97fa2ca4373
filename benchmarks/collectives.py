"""One rank's calls in a step, counted on torch's fake process group, and what they would cost."""

import math
from collections import Counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.inputs import Inputs
from dist_ssl.distributed import reducer
from dist_ssl.distributed.groups import Groups
from dist_ssl.distributed.world import World
from tests.rigs.jobs import on_ranks
from tests.rigs.steps import bare_step, random_batch

IMAGES_PER_RANK, GPUS_PER_NODE = 64, 8
# Assumed, not measured: one GPU's work, a hop within and between nodes, and bytes a second.
COMPUTE, NEAR_HOP, FAR_HOP, NEAR_RATE, FAR_RATE = 30e-3, 1.5e-6, 6e-6, 300e9, 40e9
LAST_BUCKET_BYTES = 25 * 2**20


class Counting(TorchDispatchMode):
    """Bytes are those of each collective's result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
            name = dist.ProcessGroup.unbox(group).group_desc
            if name == "default_pg":
                name = "loss" if "gather" in str(function) else "gradients"
            self.calls[name] += 1
            self.bytes[name] += sum(tensor.nbytes for tensor in tree_leaves(args[0]))
        return function(*args, **(kwargs or {}))


def _reduce_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook needs a result that the fake group does not give."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


class _WithOwnHook(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, **options) -> None:
        super().__init__(module, **options)
        self.register_comm_hook(None, _reduce_bucket)


def _estimate(counted: Counting, ranks: int) -> dict[str, float]:
    """Seconds. Sums go up and down a tree, gathers round a ring, and only the last bucket of
    gradients is not hidden behind the backward pass.
    """
    nodes = ranks // GPUS_PER_NODE
    rate = FAR_RATE if nodes > 1 else NEAR_RATE
    tree = 2 * ((GPUS_PER_NODE - 1) * NEAR_HOP + math.log2(nodes) * FAR_HOP)
    ring = (ranks - nodes) * NEAR_HOP + (nodes - 1) * FAR_HOP
    return {
        "compute": COMPUTE,
        "batch norm": counted.calls["batch norm"] * tree + 2 * counted.bytes["batch norm"] / rate,
        "loss": counted.calls["loss"] * ring + counted.bytes["loss"] / rate,
        "gradients": tree + 2 * LAST_BUCKET_BYTES / rate,
    }


def _count(alone: World, ranks: int) -> str:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    beside = (dist.new_group(group_desc=name) for name in ("batch norm", "host"))
    world = World(alone.device, size=ranks, groups=Groups(dist.group.WORLD, *beside))
    # The size of the images has no bearing on what is sent.
    settings = [f"train.batch_size={IMAGES_PER_RANK * ranks}", "views.size=8"]
    step = bare_step(world, *settings, config="imagenet/simclr")
    with patch.object(reducer, "DistributedDataParallel", _WithOwnHook):
        step(random_batch(step))
    with Counting() as counted:
        step(random_batch(step))
    sent = "; ".join(
        f"{name} {counted.calls[name]} x, {counted.bytes[name] / 1e6:.3g} MB"
        for name in ("gradients", "batch norm", "loss", "host")
    )
    parts = _estimate(counted, ranks)
    times = " + ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in parts.items())
    return f"{ranks} ranks: {sent}\n  estimate: {times} = {1000 * sum(parts.values()):.0f} ms"


def run(inputs: Inputs) -> None:
    for ranks in (8, 64, 1024):
        print(*on_ranks(1, _count, ranks), flush=True)
