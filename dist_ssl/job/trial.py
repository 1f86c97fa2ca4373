"""A config's first steps, run for their memory and speed. Nothing is saved."""

import resource
import sys
import time

import torch

from dist_ssl.config.schema import Config
from dist_ssl.console import count_bytes
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.data_check import check_training
from dist_ssl.job.checks import check_launch
from dist_ssl.job.feed import open_feed
from dist_ssl.job.origin import Origin
from dist_ssl.job.setup import set_up
from dist_ssl.job.step_guard import StepGuard
from dist_ssl.training.made_up import made_up_stores
from dist_ssl.training.replay.replayer import STEPS_BEFORE_A_REPLAY


def try_steps(config: Config, dataset: Dataset | None, world: World) -> str:
    """The first steps warm up, compile and audit a replay; the last is timed. A collective."""
    check_launch(config, world)
    assert dataset is not None
    # The last stage is the one that must fit.
    config = config.replacing("views", start_size=None)
    hardware = Hardware(config.train, world.device)
    with hardware.tuned():
        order, step, fit, _ = set_up(config, dataset, Origin(), hardware, world)
        check_training(dataset, order, step.state.spec, config, world)
        take_step = StepGuard(step, fit, world)
        stores = made_up_stores(step.state.network, hardware)
        with open_feed(dataset, order, step, world, stores) as feed, take_step.at_work():
            steps = STEPS_BEFORE_A_REPLAY + 1 if step.replayer.is_on else 2
            for _ in range(min(steps, step.schedule.last_step)):
                started = time.perf_counter()
                loss = take_step(feed.next()).loss.item()
                seconds = time.perf_counter() - started
    losses, memories = zip(*world.gather((loss, _peak_memory(world.device))), strict=True)
    return (
        f"loss {sum(losses) / len(losses):.3f}, {order.batch_size / seconds:,.1f} images/s "
        f"in {hardware.precision}, peak memory {count_bytes(max(memories))} per rank"
        f"{', replayed' if step.replayer.replayed_steps else ''}"
    )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
