"""Fits published weights to a data set as a new run would, for those who use them with no run."""

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.initial import initial_weights
from dist_ssl.models.pixels_in_words import describe
from dist_ssl.models.weights import Weights


def start_on(dataset: Dataset, config: Config) -> tuple[BackboneSpec, Weights | None]:
    batch_size = min(config.train.batch_size, len(dataset))
    order = Order(dataset.counts, config.seed, batch_size, config.data.lanes)
    spec, weights = initial_weights(config, found=find_pixels(dataset, order, config))
    say(describe(spec))
    return spec, weights
