"""What all methods' settings share. Each method's own are in its file, under `methods/`."""

from importlib import import_module
from typing import Any, ClassVar

from dist_ssl.config.fields import Arguments, Section, Width

# `method.name`, which is also the name of the file, and the class in it.
_CLASSES = (
    *("SimCLR", "BYOL", "SimSiam", "DCL", "MoCoV3", "DINO", "DINOv2"),
    *("LeJEPA", "MAE", "SupCon", "Refine", "Distill"),
)
BUILT_IN = {name.lower(): name for name in _CLASSES}


def built_in_method(name: str) -> Any:
    """The class. Like a user's own, it is imported by name, and brings torch with it."""
    return getattr(import_module(f"dist_ssl.methods.{name}"), BUILT_IN[name])


class MethodSettings(Section):
    """A built-in method's defaults are its published ImageNet values."""

    # Defaults under `views` that follow the method.
    views: ClassVar[dict[str, Any]] = {}

    name: str
    """One of those below, or `module:Class`."""
    hidden_dim: Width = 2048
    """Width of the heads' hidden layers."""
    out_dim: Width = 128
    """Width of the projection."""

    @classmethod
    def view_defaults(cls, size: int) -> dict[str, Any]:
        return cls.views


class OwnMethodSettings(MethodSettings):
    args: Arguments = {}  # noqa: RUF012
    """Further keyword arguments of the class."""


def settings_class(name: str) -> type[MethodSettings]:
    return built_in_method(name).Settings if name in BUILT_IN else OwnMethodSettings
