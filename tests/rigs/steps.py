"""A training step with no loader, on any device."""

import numpy as np
import torch

from dist_ssl.config.loading import load_config
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.loading.loader import Batch, Plan
from dist_ssl.models.initial import initial_weights
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State
from dist_ssl.training.step import Step
from tests.rigs.runs import TINY


def bare_step(world, *settings, config=TINY):
    config = load_config(str(config), settings)
    hardware = Hardware(config.train, world.device)
    state = State(config, *initial_weights(config), hardware, world.size)
    return Step(state, Schedule(config, steps_per_epoch=4), hardware, world)


def random_batch(step):
    config, generator = step.state.config, np.random.default_rng([step.state.step, step.world.rank])
    count, sizes = len(step.world.share(config.train.batch_size)), config.views.sizes
    seeds = generator.integers(0, 2**62, (count, len(sizes)))
    pixels = [
        torch.from_numpy(generator.integers(0, 256, (count, it, it, 3), np.uint8)) for it in sizes
    ]
    return Batch(Plan(np.arange(count), seeds), pixels)
