"""This rank's share of each training batch, and the ranks' agreement to take the step."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

import numpy as np

from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.loader import Batch, Loader, Plan
from dist_ssl.data.loading.opening import Demand, Node, open_loader
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.stored_features import NO_STORES, Stores
from dist_ssl.data.views.geometry import Cutter, NoViews, RandomCrops
from dist_ssl.data.views.masks import CropsWithMasks
from dist_ssl.data.views.user_code import Transform, resolve_transform
from dist_ssl.distributed.world import World
from dist_ssl.job.bad_images import BadImages
from dist_ssl.training.step import Step

# Past these, a vote costs nothing beside the step, and a stop should not wait for one more step.
_SECONDS_OF_A_SLOW_LOAD, _SECONDS_OF_A_SLOW_STEP = 0.5, 2.0


class Feed:
    """Before each step, a rank takes the batch after it and says whether all is well. If it was on
    every rank, the next step begins with no vote to wait for.
    """

    def __init__(
        self, loader: Loader, bad: BadImages, world: World, steps: int, *, looks_ahead: bool
    ) -> None:
        self.workers, self.seconds_waited = loader.workers, 0.0
        self._loader, self._bad, self._world = loader, bad, world
        self._steps_left, self._looks_ahead = steps, looks_ahead
        self._early_vote = world.early_vote()
        self._ahead: Future[Batch] | None = None
        self._given_at = time.monotonic()

    def next(self) -> Batch:
        """A collective. Raises on all ranks at a stop signal or a fault."""
        was_slow = time.monotonic() - self._given_at > _SECONDS_OF_A_SLOW_STEP
        future, self._ahead = self._ahead or self._loader.next(), None
        batch = self._agree_on(future) if self._early_vote.saw_trouble() else future.result()
        self._steps_left -= 1
        if self._looks_ahead and self._steps_left:
            self._early_vote.cast(self._look_ahead() or was_slow)
        self._given_at = time.monotonic()
        return batch

    def _look_ahead(self) -> bool:
        """Return whether the ranks must vote before the next step."""
        started = time.monotonic()
        self._ahead = ahead = self._loader.next()
        wait([ahead], _SECONDS_OF_A_SLOW_LOAD)
        self.seconds_waited += time.monotonic() - started
        is_good = ahead.done() and not ahead.exception() and not self._bad.new_in(ahead.result())
        return bool(not is_good or self._world.faults or self._world.stop.signal_number)

    def _agree_on(self, future: Future[Batch]) -> Batch:
        started = time.monotonic()
        ready_at: list[float] = []

        def check() -> None:
            if future.done():
                ready_at.append(time.monotonic())
            else:
                self._loader.check_alive(self._world.timeout.total_seconds())

        batch = self._world.wait_for(future, check=check)
        self.seconds_waited += ready_at[0] - started
        new = self._bad.new_in(batch)
        if self._world.vote(bool(new), stop_after=None)[0]:
            self._bad.count(self._world.gather(new))
        return batch


@contextmanager
def open_feed(
    dataset: Dataset,
    order: Order,
    step: Step,
    world: World,
    stores: Stores = NO_STORES,
) -> Iterator[Feed]:
    """A collective."""
    state, config = step.state, step.state.config
    text, needs = state.network.text_spec, state.network.needs
    steps = range(state.step, step.schedule.last_step)
    positions = world.share(order.batch_size)
    usable = np.array([bool(shard.count) and not shard.skipped for shard in dataset.shards])

    def plan(number: int) -> Plan:
        indices = order.indices(number, positions)
        seeds = order.view_seeds(number, indices, len(config.views.sizes))
        stand_ins = partial(order.stand_ins, number, usable=usable)
        for place in np.flatnonzero(~usable[dataset.shard_numbers(indices)]):
            indices[place] = next(stand_ins(int(indices[place])))
        sizes = step.sizes.cut_at(number) if needs.pixels else None
        # In the chunks' order, so that each goes to the device in one piece.
        return Plan(indices, seeds, stand_ins, sizes, stores, step.chunks.rows)

    demand = Demand(
        map(plan, steps),
        len(positions),
        lambda turn: order.shards_ahead(steps.start + turn, positions, steps.stop),
        lanes=_lanes_of_node(order, world),
    )
    transform = world.on_each(lambda: resolve_transform(config.views.transform))
    with open_loader(
        dataset,
        demand,
        _cutter(step, transform),
        config.data,
        Node(world.local_size, world.device.type == "cuda", world.on_each),
        describe=needs.labels,
        label_field=config.data.label_field,
        tokenizer=text.tokenizer if text else None,
        wrap=step.hardware.host_pixels,
    ) as loader:
        # A user's code, run in this process, seeds the generators that a step draws from.
        seeds_ours = not loader.workers and bool(transform or isinstance(dataset, OwnData))
        looks_ahead = world.size > 1 and not any(world.gather(seeds_ours))
        bad = BadImages(state.bad_samples, dataset, usable, config.data.max_bad_share)
        yield Feed(loader, bad, world, len(steps), looks_ahead=looks_ahead)


def _cutter(step: Step, transform: Transform | None) -> Cutter:
    network, views, pixels = step.state.network, step.state.config.views, step.state.spec.pixels
    if not network.needs.pixels:
        return NoViews()
    views = views.model_copy(update={"size": max(views.size, step.sizes.teacher_size)})
    if network.classes and network.classes.masks:
        return CropsWithMasks(views, transform, pixels, network.classes.masks)
    return RandomCrops(views, transform, pixels)


def _lanes_of_node(order: Order, world: World) -> int:
    first_rank = world.rank - world.local_rank
    first, last = (
        world.share(order.batch_size, rank)
        for rank in (first_rank, min(world.size, first_rank + world.local_size) - 1)
    )
    return len(np.unique(order.lanes_of(range(first.start, last.stop))))
