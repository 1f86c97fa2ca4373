"""How a backbone starts: the weights that `model.init` names, and what comes with them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Config
from dist_ssl.console import counted, say
from dist_ssl.errors import UserError
from dist_ssl.models import dual_encoders
from dist_ssl.models.backbones import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BackboneSpec,
    build_backbone,
    check_arguments,
    check_timm_name,
    is_torchvision_resnet,
    timm_model,
)
from dist_ssl.models.patches import check_patches, outline
from dist_ssl.models.published import architecture, fetch_folder, not_fetched, timm_spec
from dist_ssl.models.stored import read_weights
from dist_ssl.models.weights import Weights, spec_from_json
from dist_ssl.runs.checkpoints import Checkpoint

T = TypeVar("T")
# Arguments on which the meaning of trained weights does not depend.
_OWN_TO_EACH_RUN = re.compile(r"drop|init|img_|global_pool|momentum")


class PixelStatistics(NamedTuple):
    """The data's pixels, and each channel's mean and deviation within its range."""

    pixels: PixelFormat = PHOTOS
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def initial_weights(
    config: Config, backbone: nn.Module | None = None, found: PixelStatistics | None = None
) -> tuple[BackboneSpec, Weights | None]:
    """For a new run only. `backbone` is the user's own module, if the run has one."""
    model, views = config.model, config.views
    found = found or PixelStatistics()
    spec = BackboneSpec(architecture(model.backbone), views.size, model.args, pixels=found.pixels)
    weights = None
    if model.init and model.init != "pretrained":
        weights = read_weights(model.init, config.data)
    elif model.init and dual_encoders.is_name(model.backbone):
        weights = Weights.read(fetch_folder(model.backbone))
    if weights and weights.spec:
        spec = replace(spec, args=_with_recorded_arguments(spec, weights.spec))
    if model.zero_init_residual and not model.init and is_torchvision_resnet(spec.name):
        spec = replace(spec, args={"zero_init_residual": True, **spec.args})
    check_patches(backbone if backbone is not None else outline(spec), spec.name, views)
    if model.init == "pretrained" and not weights:
        is_timms = spec.name == model.backbone
        weights = _from_hub(spec) if is_timms else Weights.read(fetch_folder(model.backbone))
    trained_with = weights.spec if weights else None
    if weights and not weights.spec and spec.name.startswith("timm/") and "." in spec.name:
        trained_with = timm_spec(spec.name)
    trained_with = trained_with or _spec_of_module(backbone)
    if weights and trained_with:
        weights = replace(weights, own_channels=_known_channels(found.pixels, trained_with.pixels))
    pixels, mean, std = as_trained(found, trained_with, config) if trained_with else found
    for key, values in (("mean", views.mean), ("std", views.std)):
        if values and len(values) != pixels.channels:
            raise UserError(
                f"views.{key} has {counted(len(values), 'value')}, and the images have "
                f"{counted(pixels.channels, 'channel')}. Give one for each, or null."
            )
    return replace(spec, mean=views.mean or mean, std=views.std or std, pixels=pixels), weights


def as_trained(found: PixelStatistics, trained: BackboneSpec, config: Config) -> PixelStatistics:
    """Values should mean to the weights what they meant when those were trained."""
    ours, theirs = found.pixels, trained.pixels
    if ours.photos and theirs.photos:
        return PixelStatistics(ours, trained.mean, trained.std)
    if theirs.photos:
        # Give the data the mean and deviation of photos, then normalise it as photos were.
        usual = np.array([IMAGENET_MEAN, IMAGENET_STD])
        given = np.array([trained.mean, trained.std])
        if not ours.colour:
            usual, given = usual.mean(1), given.mean(1)
        scale = np.array(found.std) / usual[1]
        mean, std = found.mean + (given[0] - usual[0]) * scale, given[1] * scale
        return PixelStatistics(ours, tuple(mean.round(5).tolist()), tuple(std.round(5).tolist()))
    known = _known_channels(ours, theirs)
    if not known or not _have_same_values(ours, theirs):
        say("model.init was trained on other pixels, so range and normalisation are this data's.")
        return found

    def chosen(of_trained: Sequence[T], of_data: Sequence[T]) -> tuple[T, ...]:
        pairs = zip(known, of_data, strict=True)
        return tuple(own if channel is None else of_trained[channel] for channel, own in pairs)

    ranges = chosen(theirs.ranges, ours.ranges)
    is_set = not isinstance(config.data.value_range, str)
    # Bands that are new to the weights have ranges in this data's units.
    if (is_set and ranges != ours.ranges) or (None in known and ours.span != theirs.span):
        say("model.init was trained on other ranges, so range and normalisation are this data's.")
        return found
    takes_colour = config.views.colour == "auto" and ours.bands == theirs.bands
    pixels = ours.with_levels_of(replace(theirs, ranges=ranges))
    pixels = replace(pixels, colour=theirs.colour if takes_colour else ours.colour)
    return PixelStatistics(pixels, chosen(trained.mean, found.mean), chosen(trained.std, found.std))


def have_same_bands(data: PixelFormat, trained: PixelFormat) -> bool:
    """Whether a sensor's values can mean to the weights what those of their own data did."""
    is_alike = data.stored_channels == trained.stored_channels and data.bands == trained.bands
    is_alike &= len({data.span, trained.span} - {None}) < 2
    return is_alike and _have_same_values(data, trained)


def _have_same_values(data: PixelFormat, trained: PixelFormat) -> bool:
    return (
        not data.photos and data.per_file == trained.per_file and {*data.kinds} <= {*trained.kinds}
    )


def _known_channels(data: PixelFormat, trained: PixelFormat) -> tuple[int | None, ...] | None:
    """For each channel of the data, the weights' one for that band. None if they share none."""
    if trained.photos or data.stored_channels != trained.stored_channels:
        return None
    ours, theirs = (pixels.bands or range(pixels.stored_channels) for pixels in (data, trained))
    if tuple(ours) == tuple(theirs):
        return tuple(range(len(ours)))
    known = tuple(theirs.index(band) if band in theirs else None for band in ours)
    return known if {*known} != {None} else None


def _spec_of_module(backbone: nn.Module | None) -> BackboneSpec | None:
    """timm's models say how their photos are normalised."""
    meta = getattr(backbone, "pretrained_cfg", None)
    if not isinstance(meta, dict) or {len(meta.get(key, ())) for key in ("mean", "std")} != {3}:
        return None
    return BackboneSpec("", 0, {}, tuple(meta["mean"]), tuple(meta["std"]))


def resumed_spec(checkpoint: Checkpoint, config: Config) -> BackboneSpec:
    """The checkpoint's, with the credentials that only the config has."""
    spec = spec_from_json(checkpoint.state["backbone"]).with_credentials(config.model.args)
    return replace(spec, pixels=spec.pixels.taking_any(config.data.as_photos))


def _with_recorded_arguments(spec: BackboneSpec, recorded: BackboneSpec) -> dict[str, Any]:
    """Weights can fit by shape and still be for another network, as with `num_heads`."""
    both_timm = all(either.name.startswith("timm/") for either in (spec, recorded))
    if spec.name != recorded.name and not both_timm:
        return spec.args
    before = recorded.saved()
    theirs, ours = (
        {key: value for key, value in args.items() if not _OWN_TO_EACH_RUN.search(key)}
        for args in (before["args"], spec.saved()["args"])
    )
    for key in [key for key in ours if theirs.get(key) != ours[key]]:
        trained = repr(theirs[key]) if key in theirs else "the default"
        difference = f"model.args.{key} is {ours[key]!r}, and model.init was trained with {trained}"
        # What the arguments of a user's class mean, only they know.
        if not names_a_class(spec.name):
            raise UserError(
                f"{difference}. Pass 'model.args={{}}' to take the arguments that it records."
            )
        say(f"{difference}.")
    lost = before.get("redacted", ())
    taken = {
        key: value for key, value in theirs.items() if key not in spec.args and key not in lost
    }
    for key, value in taken.items():
        say(f"model.args.{key} is {value!r}, as model.init was trained.")
    return taken | spec.args


def _from_hub(spec: BackboneSpec) -> Weights:
    import timm

    # timm's ResNets have torchvision's layout and names.
    name = check_timm_name(spec.name) if spec.name.startswith("timm/") else spec.name
    published = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not (published and published.has_weights):
        raise UserError(
            f"There are no pretrained weights for {spec.name}. Choose a backbone such as "
            "timm/resnet18.a1_in1k, or give a weights file. To train from scratch, set model.init "
            "to null."
        )
    check_arguments(spec)
    try:
        # timm does not know the arguments of torchvision's constructors.
        args = spec.args if spec.name.startswith("timm/") else {}
        model = timm_model(replace(spec, args=args), pretrained=True)
    except Exception as error:  # The hub's client, its transport and timm each have their own.
        build_backbone(spec)  # Names the arguments, if they are at fault.
        raise not_fetched(f"timm/{name}", error) from None
    return Weights(dict(model.state_dict()), timm_spec(spec.name), is_published=True)
