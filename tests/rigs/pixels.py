"""From files to what a new run's model is given, in the test's own process."""

import numpy as np
import torch

from dist_ssl.config.loading import load_config
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.data_check import check_training
from dist_ssl.evaluation.trained.opening import Preprocess
from dist_ssl.models.backbones import BackboneSpec
from tests.rigs.runs import TINY

_CONFIGS = {}


def scenes(channels, low=200, high=3800, dtype="uint16", count=16):
    generator = np.random.default_rng(channels)
    coarse = generator.random((count, 6, 6, channels)).repeat(4, 1).repeat(4, 2)
    unit = 0.9 * coarse + 0.1 * generator.random(coarse.shape)
    return (low + (high - low) * unit).astype(dtype)


def checked(dataset, settings=None):
    """The preprocessing of a new run on a Dataset or a list of images, if the run may begin."""
    if (config := _CONFIGS.get(repr(settings))) is None:
        config = _CONFIGS[repr(settings)] = load_config(TINY, settings or {})
    dataset = OwnData(dataset) if isinstance(dataset, list) else dataset
    order = Order(dataset.counts, 0, 1, 1)
    pixels, mean, std = find_pixels(dataset, order, config)
    spec = BackboneSpec("convnet", config.views.size, {}, mean, std, pixels=pixels)
    check_training(dataset, order, spec, config, World(torch.device("cpu")))
    return Preprocess(spec, "crop")


def model_inputs(images, settings=None):
    """`(N, C, 16, 16)`."""
    return torch.stack(list(map(checked(list(images), settings), images))).numpy()
