"""Builds the order, the schedule and the step of a run. Touches no file of the run folder."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, cast

from torch import nn

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.job.classes import Survey, survey_classes
from dist_ssl.job.fitting import Fit, fit_chunks
from dist_ssl.job.frozen_teacher import open_teacher
from dist_ssl.job.origin import Origin
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.initial import PixelStatistics, initial_weights, resumed_spec
from dist_ssl.models.initial_text import initial_text
from dist_ssl.models.pixels_in_words import describe
from dist_ssl.models.task_heads import Classes
from dist_ssl.models.text import TextSpec, TextWeights
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.training.network import Blueprint
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State
from dist_ssl.training.step import Step


class Setup(NamedTuple):
    order: Order
    step: Step
    fit: Fit
    # Of a run that is new to its data, and takes classes or masks.
    survey: Survey | None


def set_up(
    config: Config,
    dataset: Dataset,
    origin: Origin,
    hardware: Hardware,
    world: World,
    module: nn.Module | None = None,
) -> Setup:
    """`module` is the user's own backbone. Only the first rank reads weights. A collective."""
    checkpoint = origin.checkpoint
    carried_on = None if origin.continues else checkpoint
    order, schedule = world.on_each(lambda: _plan(config, dataset, carried_on, world.size))
    find = cache(partial(find_pixels, dataset, order, config))
    blueprint = _blueprint(config, checkpoint, module, find, world)
    if carried_on:
        blueprint = replace(blueprint, behaviour=carried_on.behaviour)
    say(describe(blueprint.spec))
    teacher = open_teacher(config, blueprint.spec, checkpoint or find, hardware, world)
    survey = None if carried_on else survey_classes(dataset, blueprint.classes, config, world)
    classes = survey.classes if survey else blueprint.classes
    blueprint = replace(blueprint, frozen_teacher=teacher, classes=classes)

    def build() -> State:
        state = State(config, blueprint, hardware)
        if not checkpoint and not blueprint.text:
            _check_layer_decay(state)
        if checkpoint and world.is_first:
            state.restore(checkpoint) if carried_on else state.take_networks(checkpoint)
        return state

    state = world.on_each(build)
    state.spread(world)
    if len(sides := [str(sizes[0]) for sizes in state.network.sizes_by_stage]) > 1:
        say(f"The main views grow in equal parts of the run: {', '.join(sides)} px.")
    chunks = -(-schedule.batch_size // (config.train.chunk_size or schedule.batch_size))
    hardware.expect(schedule.total_steps * chunks // len(sides))
    fit = fit_chunks(state, schedule, hardware, world)
    return Setup(order, Step(state, schedule, fit.chunks, hardware, world), fit, survey)


def _check_layer_decay(state: State) -> None:
    config, blocks = state.config, state.network.adapted.student.blocks
    if config.optim.layer_decay < 1 and config.was_chosen("optim.layer_decay") and not blocks()[1:]:
        raise UserError(
            f"optim.layer_decay would do nothing, since {state.spec.name} is a single block. "
            "Set it to 1."
        )


def _plan(
    config: Config, dataset: Dataset, checkpoint: Checkpoint | None, ranks: int
) -> tuple[Order, Schedule]:
    batch_size = config.train.batch_size
    is_free = checkpoint or not config.was_chosen("train.batch_size")
    if is_free and max(2, ranks) <= len(dataset) < batch_size:
        say(
            f"The data is smaller than train.batch_size, so a batch is all {len(dataset):,} images."
        )
        batch_size = len(dataset)
    order = Order(dataset.counts, config.seed, batch_size, config.data.lanes)
    schedule = Schedule(config, order.steps_per_epoch, batch_size, has_begun=bool(checkpoint))
    if checkpoint and checkpoint.step > schedule.total_steps:
        raise UserError(
            f"train.branch_from is at step {checkpoint.step:,}, past this run's "
            f"{schedule.total_steps:,} steps. The length counts from step 0: raise it."
        )
    if checkpoint:
        has_ended = checkpoint.step == checkpoint.state["total_steps"] < schedule.total_steps
        schedule.rewarms_at = checkpoint.step if has_ended else checkpoint.state.get("rewarms_at")
    return order, schedule


def _blueprint(
    config: Config,
    checkpoint: Checkpoint | None,
    module: nn.Module | None,
    find: Callable[[], PixelStatistics],
    world: World,
) -> Blueprint:
    if checkpoint:
        saved = checkpoint.state.get("text")
        text = TextWeights(TextSpec.from_json(saved), {}) if saved else None
        saved = checkpoint.state.get("classes")
        classes = Classes.from_json(saved) if saved else None
        return Blueprint(resumed_spec(checkpoint, config), None, module, text=text, classes=classes)
    spec, weights = world.on_each(
        lambda: initial_weights(config, module, find()) if world.is_first else (None, None)
    )
    text = world.on_each(lambda: initial_text(config, weights) if world.is_first else None)
    spec, outline = world.on_first(lambda: (spec, text and replace(text, tensors={})))
    return Blueprint(cast(BackboneSpec, spec), weights, module, text=text or outline)
