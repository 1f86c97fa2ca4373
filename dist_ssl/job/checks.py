"""Mistakes that show at a glance, before any data is indexed or a model is fetched."""

import glob
import os

import torch

from dist_ssl.config.fields import is_url, names_a_class
from dist_ssl.config.schema import Config
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.labelled import check_has_bank
from dist_ssl.methods.needs import Needs
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.own_module import is_object_name
from dist_ssl.models.published import architecture
from dist_ssl.runs.reporting.events import check_tensorboard


def check_launch(config: Config, world: World, *, has_own_data: bool = False) -> None:
    if bool(config.data.train) == has_own_data:
        both = "Give either dataset= or data.train, and not both."
        none = "data.train is not set. Add data.train=PATH: a folder of images or shards, or a URL."
        raise UserError(both if has_own_data else none).on_all_ranks()
    if has_own_data and config.data.tile:
        raise UserError(
            "data.tile would have no effect: it cuts files, and not dataset=. Set it to null."
        ).on_all_ranks()
    if config.log.tensorboard:
        world.on_first(check_tensorboard)
    if config.train.batch_size < world.size:
        raise UserError(
            f"train.batch_size counts the images of all ranks, and {config.train.batch_size} is "
            f"fewer than the {world.size} ranks. Raise it, or start fewer."
        ).on_all_ranks()


def check_new_run(config: Config) -> None:
    """For a run that has no checkpoint to go by."""
    model, scored = config.model, config.eval
    paths = {"model.init": [model.init] if model.init != "pretrained" else None}
    if os.path.isabs(teacher := getattr(config.method, "teacher", "")):
        paths["method.teacher"] = [teacher]
    if scored.every_epochs and (scored.train or scored.test):
        needs = Needs.of(config.method)
        if not (needs.captions or needs.classes):
            check_has_bank(scored)
        paths |= {"eval.train": [*(scored.train or ())], "eval.test": [*(scored.test or ())]}
    for key, path in [(name, path) for name, some in paths.items() for path in some or () if path]:
        if not (os.path.exists(path) or is_url(path) or glob.has_magic(path) or "{" in path):
            raise UserError(f"{key}: {path} does not exist.")
    if not (names_a_class(model.backbone) or is_object_name(model.backbone)):
        with torch.device("meta"):
            build_backbone(
                BackboneSpec(architecture(model.backbone), config.views.size, model.args)
            )
