"""Checks a few images as the model will get them, and says how the data was read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_ssl.config.schema import Config
from dist_ssl.config.trees import Overrides, given_keys
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.overview import overview
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.loading.inputs import check_field, check_groups, check_members
from dist_ssl.data.loading.masks import check_mask_field
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.sampling import Seen, first_shard, look_at, spread_indices, spread_shards
from dist_ssl.data.views.contrast import Contrast, flatness
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.trained.opening import centre_crop
from dist_ssl.methods import takes_labels
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.pixels_in_words import describe
from dist_ssl.runs.reporting import pictures

# How many images are looked at, first and if that leaves doubt, and their most decoded bytes.
_FIRST_IMAGES, _IMAGES, _MOST_BYTES = 16, 64, 2**26
_SHOWN = 12


class _View(NamedTuple):
    contrast: Contrast
    # (S, S, C) in the run's type, and small.
    thumbnail: np.ndarray


def check_training(
    dataset: Dataset, order: Order, spec: BackboneSpec, config: Config, world: World
) -> bytes:
    """For a run that is new to its data. Returns the report's first picture. A collective."""

    def check() -> bytes:
        data, method = config.data, config.method
        # A tar's groups are its samples.
        has_tables = dataset.folders or any(shard.is_parquet for shard in dataset.shards)
        if data.label_field and not (takes_labels(method) or (data.pairs and has_tables)):
            raise UserError(
                f"data.label_field is set, and {method.name} trains with no labels. Set it to "
                "null. The labels of the scores come from eval.label_field."
            )
        if data.text_field and not dataset.selection.captions:
            raise UserError(
                f"data.text_field is set, and {method.name} trains with no captions. Set it to "
                "null, or method.name to clip or siglip."
            )
        check_members([dataset], data, "data.train")
        if data.label_field:
            check_field([dataset], data, data.label_field, "data.label_field")
        if data.pairs:
            check_groups(dataset, data)
        seen = _checked_views(dataset, spec, config, order)
        lines = _described(dataset, seen, "Data")
        thumbnails = [each.result.thumbnail for each in seen[:_SHOWN]]
        return pictures.data_sheet(
            thumbnails, spec.pixels, (spec.mean, spec.std), [*lines, describe(spec)]
        )

    return world.on_first(check)


def check_reading(
    extractor: Extractor, sets: dict[str, Dataset], overrides: Overrides = ()
) -> None:
    """For `eval` and `embed`. `sets` are by their names in messages. A collective.

    Of a run's own settings, only those among `overrides` have to be of use to these sets.
    """
    config, chosen = extractor.config, given_keys(overrides)
    datasets = list(sets.values())

    def check() -> None:
        if "data.member" in chosen:
            check_members(datasets, config.data, " or ".join(sets))
        if "data.mask_field" in chosen:
            check_mask_field(datasets, config.data)
        if "eval.label_field" in chosen and config.eval.label_field:
            check_field(datasets, config.data, config.eval.label_field, "eval.label_field")
        for name, dataset in sets.items():
            seen = _checked_views(dataset, extractor.spec, config, None)
            _described(dataset, seen, name)

    extractor.world.on_first(check)


def _checked_views(
    dataset: Dataset, spec: BackboneSpec, config: Config, order: Order | None
) -> list[Seen[_View]]:
    """The centres of some images, cut as evaluation cuts them. Only training has an `order`."""
    cutter, pixels, is_training = centre_crop(spec, "crop"), spec.pixels, order is not None
    field = config.data.label_field if is_training else config.eval.label_field

    def look(photo: Photo, _: int) -> _View:
        (view,) = cutter.cut(photo)
        step = -(-len(view) // (2 * pictures.CELL))
        return _View(Contrast.of(view, pixels, spec.std), view[::step, ::step].copy())

    def views(shards: np.ndarray, count: int) -> tuple[list[Seen[_View]], str | None]:
        indices = spread_indices(dataset, shards, count)
        seen = look_at(
            dataset, indices, config, look, pixels, _MOST_BYTES, describe=True, label_field=field
        )
        return seen, flatness({each.name: each.result.contrast for each in seen}, pixels)

    if not len(first := first_shard(dataset, order)):
        return []
    if pixels.photos:
        # Other shards may have to be fetched, and photos are seldom flat.
        seen, fault = views(first, _FIRST_IMAGES)
        if not fault:
            return seen
    seen, fault = views(spread_shards(dataset, _IMAGES), _IMAGES)
    if fault and not config.data.allow_flat:
        raise UserError(f"{fault} {_way_out(spec, is_training)}")
    return seen


def _way_out(spec: BackboneSpec, is_training: bool) -> str:
    ways = (
        "If each file has a scale of its own, as in MRI, set data.value_range=per_file. If they "
        "share one, set data.value_range=[LOW,HIGH] to the values that matter."
    )
    if spec.pixels.per_file:
        ways = "Check the files."
    elif not is_training:
        ways += " A model that dist-ssl has trained keeps its own range: give it data like its own."
    return f"{ways} If the images are meant to be so, set data.allow_flat=true."


def _described(dataset: Dataset, seen: Sequence[Seen[_View]], name: str) -> list[str]:
    labels = [each.meta.meaning for each in seen if each.meta.meaning is not None]
    lines = [f"{name}: {line}" for line in overview(dataset, labels)]
    for line in lines:
        say(line)
    return lines
