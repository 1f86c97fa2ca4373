"""Builds the order, the schedule and the step of a run. Touches no file of the run folder."""

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.config.schema import Config
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.loading.order import Order
from dist_ssl.models.initial import initial_weights
from dist_ssl.models.weights import spec_from_json
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State
from dist_ssl.training.step import Step


def check_launch(config: Config, world: World) -> None:
    if not config.data.train:
        raise UserError(
            "data.train is not set. Add data.train=PATH: a folder of images or shards, or a URL."
        ).on_all_ranks()
    if config.train.batch_size < world.size:
        raise UserError(
            f"train.batch_size counts the images of all ranks, and {config.train.batch_size} is "
            f"fewer than the {world.size} ranks. Raise it, or start fewer."
        ).on_all_ranks()


def build_step(
    config: Config, dataset: Dataset, checkpoint: Checkpoint | None, world: World
) -> tuple[Order, Step]:
    """A collective."""

    def plan() -> tuple[Order, Schedule]:
        order = Order(dataset.counts, config.seed, config.train.batch_size, config.data.lanes)
        schedule = Schedule(config, order.steps_per_epoch)
        if checkpoint and checkpoint.step > schedule.total_steps:
            raise UserError(
                f"train.branch_from is at step {checkpoint.step:,}, past this run's "
                f"{schedule.total_steps:,} steps. The length counts from step 0: raise it."
            )
        return order, schedule

    def build() -> State:
        state = State(config, spec, initial, hardware, world.size)
        if checkpoint:
            state.restore(checkpoint)
        return state

    order, schedule = world.on_each(plan)
    if checkpoint:
        spec, initial = spec_from_json(checkpoint.state["backbone"]), None
    else:
        spec, initial = world.on_first(lambda: initial_weights(config))
    hardware = Hardware(config.train, world.device)
    return order, Step(world.on_each(build), schedule, hardware, world)


def out_of_memory(config: Config) -> UserError:
    smaller = max(
        2, min(config.train.chunk_size or config.train.batch_size, config.train.batch_size) // 2
    )
    return UserError(
        f"The device is out of memory. Run the same command with train.chunk_size={smaller}: the "
        "run resumes, with the same batch and all its negatives."
    )
