"""The heads of fine-tuned models, and the classes that they tell apart."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.losses.rows import no_autocast
from dist_ssl.models.tokens import with_patches


@dataclass(frozen=True)
class Classes:
    """In the order of a head's outputs. They are saved with the run and with its exports."""

    names: tuple[str, ...]
    # What the values of masks mean. None if the classes are those of whole images.
    masks: MaskClasses | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        masks = MaskClasses.from_json(fields["masks"]) if fields["masks"] else None
        return cls(tuple(fields["names"]), masks)

    def saved(self) -> dict[str, Any]:
        return {"names": list(self.names), "masks": self.masks.saved() if self.masks else None}

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class HeadSpec:
    """All that it takes to rebuild a head."""

    classes: Classes
    # Of the backbone's pooled features, or for masks of its patch features.
    width: int
    # For masks: the width of the branch that adds detail, and the logits along a patch's side.
    hidden_dim: int | None = None
    upscale: int = 1

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        classes = Classes.from_json(fields["classes"])
        return cls(classes, fields["width"], fields["hidden_dim"], fields["upscale"])

    def saved(self) -> dict[str, Any]:
        return {**vars(self), "classes": self.classes.saved()}

    def build(self) -> "Head":
        return Segmenter(self) if self.classes.masks else Head(self)


class Head(nn.Linear):
    """`(N, D)` pooled features to `(N, K)` logits."""

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec.width, len(spec.classes))
        self.spec = spec

    def forward(self, features: Tensor) -> Tensor:
        # A pretrained model's features share a large mean, which bfloat16 would not cancel.
        with no_autocast(features.device):
            return super().forward(features.to(self.weight.dtype))


class Segmenter(Head):
    """`(N, h, w, D)` patch features to `(N, K, upscale * h, upscale * w)` logits.

    A linear layer gives each patch its classes. A small branch, which starts at zero, looks at the
    patch's neighbours too and tells where in the patch each class lies.
    """

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.detail = None
        if spec.hidden_dim:
            last = nn.Conv2d(spec.hidden_dim, len(spec.classes) * spec.upscale**2, 1, bias=False)
            nn.init.zeros_(last.weight)
            first = nn.Conv2d(spec.width, spec.hidden_dim, 3, padding=1)
            self.detail = nn.Sequential(first, nn.GELU(), last, nn.PixelShuffle(spec.upscale))

    def forward(self, features: Tensor) -> Tensor:
        logits = super().forward(features).permute(0, 3, 1, 2)
        logits = F.interpolate(logits, scale_factor=self.spec.upscale, mode="bilinear")
        if self.detail is None:
            return logits
        return logits + self.detail(F.layer_norm(features, [self.in_features]).permute(0, 3, 1, 2))


class Predictor(nn.Module):
    """`(N, C, S, S)` normalised images to probabilities: `(N, K)`, or `(N, K, h, w)` for masks."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> Tensor:
        return self.with_features(images)[1]

    def with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The `(N, D)` pooled features first."""
        if self.head.spec.classes.masks:
            pooled, features = with_patches(self.backbone, images)
        else:
            pooled = features = self.backbone(images)
        return pooled, self.head(features).softmax(1)


@dataclass(frozen=True)
class HeadWeights:
    spec: HeadSpec
    tensors: dict[str, Tensor]
    # What their names begin with in a weights file.
    prefix: str = "task_head."

    @classmethod
    def of_file(
        cls, meta: dict[str, Any], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], Self]:
        """Also return the tensors that are the backbone's."""
        prefix = meta["prefix"]
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        rest = {name: tensor for name, tensor in tensors.items() if name not in own}
        own = {name.removeprefix(prefix): tensor for name, tensor in own.items()}
        return rest, cls(HeadSpec.from_json(meta), own, prefix)

    def for_file(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its part of the file's metadata, and its tensors."""
        tensors = {self.prefix + name: tensor for name, tensor in self.tensors.items()}
        return {**self.spec.saved(), "prefix": self.prefix}, tensors

    def build(self, dtype: torch.dtype) -> Head:
        """On the CPU."""
        with torch.random.fork_rng(devices=[]):
            head = self.spec.build().to(dtype)
        head.load_state_dict(self.tensors)
        return head.eval()
