"""Settings that count only beside others. A user who gives one in vain is told so."""

import re
from collections.abc import Collection

from dist_ssl.config.changes import flatten
from dist_ssl.config.methods import CaptionSettings
from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import Overrides, given_keys
from dist_ssl.errors import UserError

_AUGMENTATIONS = (
    *("start_size", "min_scale", "flip", "vertical_flip", "quarter_turns", "jitter"),
    *("jitter_probability", "grey", "blur", "solarize", "token_drop", "transform"),
)


def check_all_take_effect(config: Config, parent: Config | None) -> None:
    """For a new run. A default, or the value of the run that it starts from, is no choice."""
    values = flatten(config)
    for key, reason in _unused_settings(config).items():
        section, name = key.split(".")
        default = type(getattr(config, section)).model_fields[name].default
        if section == "views":
            default = config.method.views.get(name, default)
        default = list(default) if isinstance(default, tuple) else default
        if config.was_chosen(key) and values[key] not in (default, parent and flatten(parent)[key]):
            raise UserError(f"{key} would have no effect: {reason}. Leave it out.")


def check_as_photos(config: Config, trained_on: PixelFormat) -> None:
    """For weights whose pixel format is settled."""
    if config.data.as_photos and not trained_on.photos:
        raise UserError(
            "data.as_photos would have no effect: these weights were trained on a sensor's own "
            "values, and know only those. Leave it out."
        )


def refuse_unused(overrides: Overrides, unused: Collection[str]) -> None:
    """For the commands that take a few settings from the sections that `train` has."""
    for key in given_keys(overrides):
        if key in unused:
            raise UserError(f"{key} would have no effect on this command. Leave it out.")


def _unused_settings(config: Config) -> dict[str, str]:
    optimizer, model, views = config.optim.name, config.model, config.views
    is_resnet = re.fullmatch(r"(wide_)?resnex?t\w+", model.backbone)
    conditions = {
        "optim.trust": (optimizer == "lars", "only LARS has one"),
        "optim.beta2": (optimizer in ("adamw", "muon"), "only AdamW and Muon have one"),
        "optim.relative_lr": (optimizer in ("adamw", "muon"), "it is for AdamW and Muon"),
        "optim.decay_1d": (optimizer != "lars", "LARS never decays those"),
        "model.init_prefix": (model.init, "model.init names no weights"),
        "model.zero_init_residual": (
            is_resnet and not model.init,
            "it is for a torchvision ResNet without model.init",
        ),
        "method.out_dim": (config.method.name != "distill", "the teacher's width decides it"),
        "views.small_size": (views.small_crops, "views.small_crops is 0"),
        "views.small_min_scale": (views.small_crops, "views.small_crops is 0"),
    }
    if isinstance(method := config.method, CaptionSettings):
        conditions["method.locked_pass"] = (method.lock != "none", "method.lock is none")
        conditions |= dict.fromkeys(
            (f"views.{name}" for name in _AUGMENTATIONS),
            (not method.stores("image"), "with method.locked_pass=once, each image is seen once"),
        )
    return {key: reason for key, (counts, reason) in conditions.items() if not counts}
