"""Settings that the user has left open, and that follow from the model and the data."""

import os
from typing import Any

from dist_ssl.config.fields import is_bucket, names_a_class, on_disk_or_bucket
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import dotted
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.loading.masks import has_masks
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.sources import find_source
from dist_ssl.job.origin import open_own_data, stored_start
from dist_ssl.methods.needs import Needs
from dist_ssl.models.backbones import is_torchvision_resnet
from dist_ssl.models.own_module import is_object_name
from dist_ssl.models.published import HUBS
from dist_ssl.runs.checkpoints import Checkpoint

_METHOD, _BACKBONE, _INIT, _SIZE = "method.name", "model.backbone", "model.init", "views.size"


def implied_settings(config: Config, items: Any, world: World) -> dict[str, Any]:
    """As overrides. `items` is the user's own data set, if any. A collective."""
    needs = world.on_each(lambda: Needs.of(config.method))
    path = world.on_first(lambda: _as_path(config.model.backbone))
    state = stored_start(config, world)[0] if path or needs.classes else {}
    # A run that has a checkpoint keeps what it found, though its first model may be gone by now.
    stored = dotted(state["config"]) if "step" in state else {}
    implied = world.on_first(lambda: _of_model(config, path, stored, needs))
    if not needs.classes:
        return implied
    segments = needs.masks
    if config.method.name == "classify" and config.is_open(_METHOD):
        segments = stored[_METHOD] == "segment" if stored else _has_masks(config, items, world)
        if segments:
            implied[_METHOD] = "segment"
    if segments and config.is_open("eval.fit"):
        implied["eval.fit"] = "stretch"
    if config.data.label_field and config.is_open("eval.label_field"):
        implied["eval.label_field"] = config.data.label_field
    return implied


def _of_model(
    config: Config, path: str | None, stored: dict[str, Any], needs: Needs
) -> dict[str, Any]:
    """`path` is `model.backbone`, if that is no name. Only fine-tuning takes the model's size."""
    backbone, init = config.model.backbone, config.model.init
    if is_object_name(backbone):
        return {_INIT: None} if init == "pretrained" and config.is_open(_INIT) else {}
    if path and not (config.is_open(_INIT) or init == "pretrained"):
        raise UserError(f"model.backbone names the weights in {path}, so leave model.init out.")
    keys = [key for key in (_BACKBONE, _SIZE) if needs.classes and config.is_open(key)]
    if not path:
        if not (init and keys) or init == "pretrained":
            return {}
        found = stored or _recorded(init, config)
        return {key: found[key] for key in keys if key in found}
    if not (found := stored or _recorded(path, config)):
        raise UserError(
            f"{path} does not say which backbone it is for. Give it as model.init, and name the "
            "backbone, such as resnet50, in model.backbone."
        )
    return {_INIT: path} | {key: found[key] for key in (_BACKBONE, *keys)}


def _as_path(backbone: str) -> str | None:
    """None for a name. A run folder may well be called after its backbone."""
    if is_bucket(backbone):
        return on_disk_or_bucket(backbone)
    is_name = backbone == "convnet" or is_torchvision_resnet(backbone) or backbone.startswith(HUBS)
    place = os.path.expanduser(backbone)
    is_path = os.path.lexists(place) or "/" in place
    return os.path.abspath(place) if is_path and not is_name else None


def _recorded(location: str, config: Config) -> dict[str, Any]:
    """Nothing for a file that does not say what it is for."""
    if not (is_bucket(location) or os.path.exists(location)):
        raise UserError(
            f"The model to start from, {location}, does not exist. Give a run folder, a "
            "checkpoint or an export, or in model.backbone a name such as timm/resnet18."
        )
    source = find_source(location, [], config.data)
    if not (backbone := source.defaults["model"].get("backbone")):
        return {}
    is_named = backbone == config.model.backbone or isinstance(source.ours, Checkpoint)
    if names_a_class(backbone) and not is_named:
        raise UserError(
            f"{location} holds weights for {backbone}. Weights never cause an import: if you trust "
            f"that class, set model.backbone={backbone} and model.init={location}."
        )
    return {_BACKBONE: backbone, _SIZE: source.defaults["views"]["size"]}


def _has_masks(config: Config, items: Any, world: World) -> bool:
    if items is not None:
        dataset = open_own_data(items, world)
    elif config.data.train:
        search = Search(config.data.train, config.data, groups=True, one_split=True)
        dataset = open_dataset(search, world)
    else:
        return False
    return world.on_first(lambda: has_masks(dataset, config.data))
