"""NT-Xent, forward and backward, at 128 dimensions."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, interleave, ratio, seconds, verdict
from dist_ssl.compiling import Compiler
from dist_ssl.distributed.world import World
from dist_ssl.losses import contrastive_loss
from tests import dense
from tests.rigs.jobs import on_ranks

ours = partial(contrastive_loss, temperature=0.1)


def both_ways(loss: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> None:
    torch.autograd.grad(loss(rows), rows)[0][0, 0].item()


def _memory(world: World) -> float:
    rows = torch.randn(2 * 32768, 128, requires_grad=True)
    return added_memory_mb(lambda: both_ways(ours, rows))


def on_cpu(inputs: Inputs) -> None:
    from lightly.loss import NTXentLoss

    rows = torch.randn(2 * 8192, 128, requires_grad=True)
    losses = {
        "ours": ours,
        "lightly": lambda it: NTXentLoss(0.1)(*it.chunk(2)),
        "dense": lambda it: dense.nt_xent(it, 0.1).mean(),
    }
    timed = {
        name: lambda loss=loss: 8192 / seconds(lambda: both_ways(loss, rows))
        for name, loss in losses.items()
    }
    rates = interleave(timed, inputs.repeats, "images/s at batch 8,192, fp32, one thread")
    ratio(rates, "ours", "lightly", 5)
    ratio(rates, "ours", "dense", 2.5)
    (added,) = on_ranks(1, _memory)
    print(f"=> added memory at batch 32,768: {added:.0f} MB; target 300: {verdict(added <= 300)}")


def on_gpu(world: World) -> str:
    torch.set_float32_matmul_precision("high")
    rows = torch.randn(2 * 262144, 128, device=world.device, requires_grad=True)
    with Compiler().at_work():
        taken = [seconds(lambda: both_ways(ours, rows)) for _ in range(3)]
    memory = torch.cuda.max_memory_allocated() / 1e9
    return f"=> loss at batch 262,144: {min(taken):.2f} s and {memory:.1f} GB"
