"""Backbones: modules that map `(N, C, H, W)` images to `(N, D)` features."""

import difflib
import math
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from dist_ssl import plugins
from dist_ssl.config.fields import names_a_class
from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.console import counted
from dist_ssl.errors import UserError
from dist_ssl.models.modes import evaluating
from dist_ssl.models.own_module import is_object_name
from dist_ssl.redaction import redact_tree, redact_values

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These would make a library load a file or a URL of its own accord.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "weights", "cache_dir")


class SizeError(UserError):
    """A backbone does not suit a size of image. The arguments are the cause, the advice with `{}`
    for the settings that decide the size, and those settings.
    """

    def __str__(self) -> str:
        cause, advice, settings = self.args
        return f"{cause} {advice.format(settings)}"

    def decided_by(self, setting: str) -> "SizeError":
        return SizeError(*self.args[:2], setting)


@dataclass(frozen=True)
class BackboneSpec:
    """All that it takes to rebuild a backbone and feed it."""

    name: str
    size: int
    args: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    # The arguments that lost a credential when this was saved.
    redacted: tuple[str, ...] = ()
    pixels: PixelFormat = PHOTOS

    def saved(self) -> dict[str, Any]:
        """The form that is written to files."""
        fields = redact_tree(asdict(self))
        lost = [key for key, value in self.args.items() if fields["args"].get(key) != value]
        redacted = sorted({*fields.pop("redacted"), *lost})
        return {**fields, "redacted": redacted} if redacted else fields

    def with_credentials(self, args: dict[str, Any]) -> Self:
        """Take the saved arguments' whole, and perhaps renewed, values from the user's `args`."""
        whole = {
            key: value for key, value in args.items() if redact_tree({key: value}) != {key: value}
        }
        still_lost = tuple(key for key in self.redacted if key not in whole)
        return replace(self, args=self.args | whole, redacted=still_lost)


class ConvNet(nn.Sequential):
    """Four blocks that learn in CPU minutes; 128 features."""

    def __init__(self, channels: int = 3, /) -> None:
        layers: list[nn.Module] = []
        blocks = ((channels, 16, 2), (16, 64, 2), (64, 128, 2), (128, 128, 1))
        for inputs, outputs, stride in blocks:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_backbone(spec: BackboneSpec, *, several_sizes: bool = False) -> nn.Module:
    """With random weights. `several_sizes` makes a ViT accept crops other than `spec.size`."""
    if is_object_name(spec.name):
        raise UserError(
            f"This run's backbone is {spec.name}, which only your code can build. From Python, "
            "pass an instance as backbone=."
        )
    try:
        return _construct(spec, several_sizes)
    except Exception as error:  # A constructor may raise anything at a value that it cannot take.
        raise _explained(error, spec) from None


def _construct(spec: BackboneSpec, several_sizes: bool) -> nn.Module:
    if names_a_class(spec.name):
        found = plugins.find("model.backbone", spec.name, nn.Module)
        return plugins.construct("model.backbone", spec.name, found, **spec.args)
    check_arguments(spec)
    if spec.name == "convnet":
        return ConvNet(spec.pixels.channels, **spec.args)
    if not spec.name.startswith("timm/"):
        return _resnet(spec)
    model = timm_model(spec, several_sizes=several_sizes)
    if spec.args.get("weight_init") == "moco":
        _start_patch_embedding_as_moco(model.patch_embed.proj)
    return model


def check_arguments(spec: BackboneSpec) -> None:
    for key in spec.args:
        if key.startswith(_LOADING_ARGUMENTS):
            raise UserError(f"model.args.{key} is not allowed. Choose weights with model.init.")


def _explained(error: Exception, spec: BackboneSpec) -> UserError:
    credentials = ""
    if spec.redacted:
        keys = ", ".join(f"model.args.{key}" for key in spec.redacted)
        credentials = (
            f" Credentials are never saved. Give {keys} again as a setting; or from "
            "Python, pass the module itself as backbone=."
        )
    if isinstance(error, UserError):
        return UserError(redact_values(f"{error}{credentials}", spec.args))
    cause = f"{spec.name} could not be built ({type(error).__name__}: {error}).{credentials}"
    given = "".join(f", model.args.{key}" for key in spec.args) or " and model.args"
    return SizeError(redact_values(cause, spec.args), "Check {}.", f"views.size{given}")


def _start_patch_embedding_as_moco(projection: nn.Conv2d) -> None:
    """timm's `weight_init="moco"` leaves this layer out. It is Xavier's, as for a linear one."""
    bound = math.sqrt(6 / (projection.weight[0].numel() + projection.out_channels))
    nn.init.uniform_(projection.weight, -bound, bound)
    if projection.bias is not None:
        nn.init.zeros_(projection.bias)


def is_torchvision_resnet(name: str) -> bool:
    return re.fullmatch(r"(wide_)?resnex?t\w+", name) is not None


def _resnet(spec: BackboneSpec) -> nn.Module:
    from torchvision import models

    known = [name for name in models.list_models(models) if "resnet" in name or "resnext" in name]
    name = "resnet18" if spec.name == "resnet18_cifar" else spec.name
    if name not in known:
        raise UserError(
            f"model.backbone: {spec.name} is not convnet, resnet18_cifar, timm/NAME, module:Class "
            f"or one of {', '.join(known)}."
        )
    model = models.get_model(name, **spec.args)
    model.fc = nn.Identity()
    is_small, channels = spec.name == "resnet18_cifar", spec.pixels.channels
    if is_small or channels != 3:
        kernel, stride = (3, 1) if is_small else (7, 2)
        model.conv1 = nn.Conv2d(channels, 64, kernel, stride, kernel // 2, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    if is_small:
        model.maxpool = nn.Identity()
    return model


def check_timm_name(backbone: str) -> str:
    """Return timm's own name. Its `source:name` forms are refused, since they fetch a config."""
    import timm

    name = backbone.removeprefix("timm/")
    if ":" in name or not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)[0]
        raise UserError(f"model.backbone: timm has no model {name}. The nearest is timm/{nearest}.")
    if "." in name and name not in timm.list_pretrained():
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UserError(f"model.backbone: timm has no weights {name}. It has: {', '.join(tagged)}.")
    return name


def timm_model(spec: BackboneSpec, *, several_sizes: bool = False, pretrained: bool = False) -> Any:
    import timm

    name = check_timm_name(spec.name)
    common = {"num_classes": 0, "in_chans": spec.pixels.channels}
    # Only by trying can one learn whether a timm model takes these.
    sizings: list[dict[str, Any]] = [{"img_size": spec.size}]
    if several_sizes:
        sizings.insert(0, {"img_size": spec.size, "dynamic_img_size": True})
    for sizing in sizings:
        try:
            return timm.create_model(name, pretrained, **{**common, **sizing, **spec.args})
        except TypeError as error:
            if "img_size" not in str(error):
                raise
    return timm.create_model(name, pretrained, **{**common, **spec.args})


def feature_width(backbone: nn.Module, name: str, sizes: list[int], channels: int = 3) -> int:
    """Found by trying each size of view, which also shows that the backbone takes it."""
    for size in sorted(set(sizes)):
        try:
            with evaluating(backbone):
                features = backbone(torch.zeros(2, channels, size, size))
        except Exception as error:
            if channels != 3 and (names_a_class(name) or is_object_name(name)):
                raise UserError(
                    f"{name} cannot take views of {counted(channels, 'channel')} and {size} px: "
                    f"{error}. Build it for that many input channels, or give it the number that "
                    "it takes with data.bands, as in data.bands=[0,0,0] for grey images."
                ) from None
            raise SizeError(
                f"{name} cannot take views of {size} px: {error}",
                "Change {} to suit it.",
                "views.size, views.start_size, views.small_size, views.small_crops or model.args",
            ) from None
        if not isinstance(features, torch.Tensor) or features.dim() != 2:
            raise UserError(f"model.backbone: {name} must return one (N, D) tensor of features.")
    return features.shape[1]
