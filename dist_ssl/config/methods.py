"""Each method's settings and views. The defaults are the published ImageNet values."""

from typing import Any, ClassVar

from dist_ssl.config.fields import Arguments, Count, NotNegative, Positive, Section, Share

_BYOL_VIEWS: dict[str, Any] = {
    "jitter": (0.4, 0.4, 0.2, 0.1),
    "blur": (1.0, 0.1),
    "solarize": (0.0, 0.2),
}
_LARGEST_SIZE_WITHOUT_SMALL_CROPS = 64


class MethodSettings(Section):
    views: ClassVar[dict[str, Any]] = {}

    name: str
    """`simclr`, `byol`, `simsiam`, `dcl`, `mocov3`, `dino` or `module:Class`."""
    hidden_dim: Count = 2048
    """Width of the heads' hidden layers."""
    out_dim: Count = 128
    """Width of the projection."""

    @classmethod
    def view_defaults(cls, size: int) -> dict[str, Any]:
        return cls.views

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of the method's class."""
        return self.model_dump(exclude={"name"})


class DCLSettings(MethodSettings):
    temperature: Positive = 0.1
    """Cosine similarities are divided by this."""


class SimCLRSettings(DCLSettings):
    focal_gamma: NotNegative = 0.0
    """Weighs each row's loss by (1 - p)^gamma, p being the probability of its partner."""


class SimSiamSettings(MethodSettings):
    views: ClassVar = {"min_scale": 0.2, "jitter": (0.4, 0.4, 0.4, 0.1)}

    out_dim: Count = 2048


class BYOLSettings(MethodSettings):
    views: ClassVar = _BYOL_VIEWS

    hidden_dim: Count = 4096
    out_dim: Count = 256
    teacher_momentum: Share = 0.99
    """At the start; it rises to 1 along a cosine."""


class MoCoV3Settings(BYOLSettings):
    views: ClassVar = {**_BYOL_VIEWS, "min_scale": 0.2}

    temperature: Positive = 1.0
    projector_layers: Count = 2
    """The published ViT recipe has 3."""


class DINOSettings(MethodSettings):
    out_dim: Count = 65536
    bottleneck_dim: Count = 256
    """Width of the normalised layer before the prototypes."""
    head_batch_norm: bool = False
    """Batch norm in the head's hidden layers."""
    temperature: Positive = 0.1
    teacher_temperature: Positive = 0.04
    """After its warm-up, which starts from 0.04."""
    teacher_warmup_epochs: NotNegative = 0.0
    """Length of the teacher temperature's linear warm-up."""
    teacher_momentum: Share = 0.996
    centre_momentum: Share = 0.9
    """Of the running mean that is taken from the teacher's logits."""
    freeze_prototypes_epochs: NotNegative = 1.0
    """The last layer gets no update for this long."""

    @classmethod
    def view_defaults(cls, size: int) -> dict[str, Any]:
        small_crops = 8 if size > _LARGEST_SIZE_WITHOUT_SMALL_CROPS else 0
        return {**_BYOL_VIEWS, "min_scale": 0.4, "small_crops": small_crops}


class OwnMethodSettings(MethodSettings):
    args: Arguments = {}  # noqa: RUF012
    """Further keyword arguments of the class."""

    def arguments(self) -> dict[str, Any]:
        return {"hidden_dim": self.hidden_dim, "out_dim": self.out_dim, **self.args}


BUILT_IN: dict[str, type[MethodSettings]] = {
    "simclr": SimCLRSettings,
    "byol": BYOLSettings,
    "simsiam": SimSiamSettings,
    "dcl": DCLSettings,
    "mocov3": MoCoV3Settings,
    "dino": DINOSettings,
}
