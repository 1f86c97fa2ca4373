"""Settings that the user has left open, and that follow from the model and the data."""

import os
from typing import Any

from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.config.changes import flatten
from dist_ssl.config.fields import is_bucket, names_a_class, on_disk_or_bucket
from dist_ssl.config.schema import Config
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.job.origin import open_own_data, stored_start
from dist_ssl.loading.masks import has_masks
from dist_ssl.methods.needs import Needs
from dist_ssl.models.backbones import is_torchvision_resnet
from dist_ssl.models.own_module import is_object_name
from dist_ssl.models.published import HUBS
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.trained.sources import find_source

_METHOD, _BACKBONE, _INIT, _SIZE = "method.name", "model.backbone", "model.init", "views.size"


def implied_settings(config: Config, items: Any, world: World) -> dict[str, Any]:
    """As overrides. A run that has begun keeps what it found then. A collective."""
    needs, model = world.on_each(lambda: Needs.of(config.method)), config.model
    path = world.on_first(lambda: _as_path(model.backbone))
    implied: dict[str, Any] = {}
    if is_object_name(model.backbone) and model.init == "pretrained" and config.is_open(_INIT):
        implied[_INIT] = None
    if not (path or needs.classes):
        return implied
    stored, _ = stored_start(config, world)
    if path:
        if not config.is_open(_INIT) and model.init != "pretrained":
            raise UserError(
                f"model.backbone names the weights in {path}, so leave model.init out."
            ).on_all_ranks()
        implied[_INIT] = path
    start = path or (model.init if model.init != "pretrained" else None)
    keys = [_BACKBONE] if path or config.is_open(_BACKBONE) else []
    if needs.classes and config.is_open(_SIZE):
        keys.append(_SIZE)
    if start and keys:
        found = flatten(stored) if stored else world.on_first(lambda: _recorded(start, config))
        if path and not found:
            raise UserError(
                f"{path} does not say which backbone it is for. Give it as model.init, and name "
                "the backbone, such as resnet50, in model.backbone."
            ).on_all_ranks()
        implied |= {key: found[key] for key in keys if key in found}
    segments = needs.classes and needs.masks
    if config.method.name == "classify" and config.is_open(_METHOD):
        segments = stored.method.name == "segment" if stored else _has_masks(config, items, world)
        if segments:
            implied[_METHOD] = "segment"
    if segments and config.is_open("eval.fit"):
        implied["eval.fit"] = "stretch"
    if needs.classes and config.data.label_field and config.is_open("eval.label_field"):
        implied["eval.label_field"] = config.data.label_field
    return implied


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
