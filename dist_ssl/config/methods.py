"""What all methods' settings share. Each method's own are its class's `Settings`."""

import inspect
import os
from functools import cache
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ConfigDict, Field

from dist_ssl import plugins
from dist_ssl.config.fields import (
    AnyModel,
    Arguments,
    Count,
    LocalPath,
    Positive,
    Section,
    Share,
    Width,
)

# `method.name`, which is also the name of the file, and the class in it.
_CLASSES = (
    *("SimCLR", "BYOL", "SimSiam", "DCL", "MoCoV3", "DINO", "DINOv2"),
    *("LeJEPA", "MAE", "SupCon", "Refine", "Distill", "CLIP", "SigLIP", "Classify", "Segment"),
)
BUILT_IN = {name.lower(): name for name in _CLASSES}
DEFAULT_METHOD = "simclr"
# Defaults under `views`, for a method that takes one view and leaves its colours as they are.
ONE_PLAIN_VIEW: dict[str, Any] = {
    "main_crops": 1,
    "jitter": (0.0, 0.0, 0.0, 0.0),
    "grey": 0.0,
    "blur": (0.0, 0.0),
}
# The width and depth of the text towers that start from scratch.
TEXT_SIZES = {"tiny": (64, 2), "small": (256, 6), "base": (512, 12), "large": (768, 12)}


class MethodSettings(Section):
    """A built-in method's defaults are its published ImageNet values."""

    # Defaults under `views` that follow the method.
    views: ClassVar[dict[str, Any]] = {}

    name: str = DEFAULT_METHOD
    """One of those below, or `module:Class`."""
    hidden_dim: Width = 2048
    """Width of the heads' hidden layers."""
    out_dim: Width = 128
    """Width of the projection."""

    @classmethod
    def view_defaults(cls, size: int) -> dict[str, Any]:
        return cls.views

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of the method's class."""
        values = {key: value for key, value in self if key != "name"}
        further = values.pop("args", {})
        return values | further


class FrozenTeacherSettings(MethodSettings):
    """A method whose settings extend these gets a frozen model's features with each chunk."""

    teacher: AnyModel = "timm/vit_small_patch14_dinov2.lvd142m"
    """A pretrained model's name, a run folder, a checkpoint or an export."""
    teacher_size: Annotated[Count, Field(le=4096)] | None = None
    """The side of the teacher's input; null is its usual one, at most 224 if pretrained."""
    teacher_pass: Literal["once", "each_view"] = "once"
    """`once` keeps each image's pooled feature on disk. `each_view` matches patches too."""
    teacher_cache: LocalPath | None = None
    """A folder in which runs share the features of `once`. They are known by their pixels."""

    @property
    def matches_patches(self) -> bool:
        """Whether the method also takes the teacher's patch features."""
        return False


def _name_or_folder(name: str) -> str:
    is_ours = name in TEXT_SIZES or name == "bytes"
    return os.path.abspath(name) if os.path.isdir(name) and not is_ours else name


class CaptionSettings(MethodSettings):
    """A method whose settings extend these gets a text tower, and a caption for each image."""

    # A caption may tell left from right, and name a colour.
    views: ClassVar = ONE_PLAIN_VIEW | {"min_scale": 0.9, "flip": 0.0}

    hidden_dim: Width | None = None  # type: ignore[assignment]
    """null makes both projections linear."""
    out_dim: Width | None = None  # type: ignore[assignment]
    """Width of the shared space; null is that of a two-tower `model.init`, else 512."""
    text_model: Annotated[str, AfterValidator(_name_or_folder)] | None = None
    """A transformers encoder, or `tiny`, `small`, `base`, `large`; null is `init`'s, or MPNet."""
    tokenizer: Annotated[str, AfterValidator(_name_or_folder)] | None = None
    """For a tower from scratch: a model's name or folder, or `bytes`; null is BERT's, uncased."""
    context_length: Annotated[Count, Field(ge=4, le=8192)] | None = None
    """Tokens at which a caption is cut; null is that of a two-tower `model.init`, else 64."""
    lock: Literal["none", "image", "text", "both"] = "none"
    """The towers that do not train. The projections always do."""
    locked_pass: Literal["once", "each_step"] = "once"
    """`once` keeps a locked tower's features on disk, so images get no augmentation."""
    head_lr_scale: Positive = 1.0
    """Multiplies the learning rate of a fine-tuned head, or of new projections and their scale."""
    head_dropout: Annotated[Share, Field(lt=1)] = 0.0
    """For new projections: the share of the towers' features that is dropped before them."""
    first_scale: Annotated[Positive, Field(le=100)] = 14.29
    """For new projections: where the learned scale of the cosines starts."""

    def locks(self, tower: Literal["image", "text"]) -> bool:
        return self.lock in (tower, "both")

    def stores(self, tower: Literal["image", "text"]) -> bool:
        return self.locks(tower) and self.locked_pass == "once"


class StoredMethodSettings(MethodSettings):
    """Those of a user's class as a run saved them. Reading a run imports nothing."""

    model_config = ConfigDict(extra="allow")

    hidden_dim: Width | None = None  # type: ignore[assignment]
    out_dim: Width | None = None  # type: ignore[assignment]


@cache
def with_args(declared: type[MethodSettings]) -> type[MethodSettings]:
    """The settings of a class that is named as `module:Class`."""

    class Settings(declared):  # type: ignore[valid-type,misc]
        args: Arguments = {}  # noqa: RUF012
        """Further keyword arguments of the class."""

        def __reduce__(self) -> Any:
            return _unpickled, (declared, dict(self))

    return Settings


def _unpickled(declared: type[MethodSettings], values: dict[str, Any]) -> MethodSettings:
    return with_args(declared).model_construct(**values)


def method_class(name: str) -> Any:
    """Imports it, and torch with it."""
    if name in BUILT_IN:
        return getattr(import_module(f"dist_ssl.methods.{name}"), BUILT_IN[name])
    return plugins.find("method.name", name, import_module("dist_ssl.methods.base").Method)


def settings_class(name: str) -> type[MethodSettings]:
    """Imports the method's class."""
    method = method_class(name)
    if name in BUILT_IN:
        return method.Settings
    return with_args(method.Settings if _takes_its_settings(method) else MethodSettings)


def _takes_its_settings(method: Any) -> bool:
    """A subclass may have a narrower constructor than the class whose `Settings` it inherits."""
    if not (inspect.isclass(method.Settings) and issubclass(method.Settings, MethodSettings)):
        return False
    keys = method.Settings.model_fields.keys() - {"name"}
    try:
        inspect.signature(method).bind_partial(**dict.fromkeys(keys))
    except TypeError:
        return False
    return True
