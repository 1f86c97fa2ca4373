"""Text towers from transformers, and the projections that give two towers one space."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dist_ssl.errors import UserError
from dist_ssl.models.tokenizer import Tokenizer, text_library

# The names of a two-tower network's parts in a checkpoint.
TOWER, IMAGE_HEAD, TEXT_HEAD = "text.", "method.image_projection.", "method.text_projection."
SCALE, BIAS = "method.logit_scale", "method.logit_bias"
# Our files of two towers use open_clip's names instead.
_TRUNK = "visual.trunk."
_IN_FILES = {
    IMAGE_HEAD: "visual.head.proj.",
    TEXT_HEAD: "text.proj.",
    SCALE: "logit_scale",
    BIAS: "logit_bias",
}
SIGLIP, CLIP = "siglip_text_model", "clip_text_model"


@dataclass(frozen=True)
class TextSpec:
    """All that it takes to rebuild a text tower and both projections, and to feed the tower."""

    # The tower's config in transformers.
    config: dict[str, Any]
    tokenizer: Tokenizer
    out_dim: int
    hidden_dim: int | None = None
    # A model on the hub with this kind of config, for libraries that cannot take the config alone.
    hub_name: str | None = None
    # Whether the projections were trained before this run began.
    is_paired: bool = False
    # The config of the published two-tower model that it comes from, if any.
    published: dict[str, Any] | None = None
    # How a locked image tower that runs once gets its images. A resume may change `eval.fit`.
    fit: str = "crop"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), tokenizer=Tokenizer(**saved["tokenizer"]))

    def saved(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def kind(self) -> str:
        return self.config["model_type"]

    def image_projection(self, width: int) -> nn.Module:
        return nn.Identity() if self.kind == SIGLIP else self.text_projection(width)

    def text_projection(self, width: int) -> nn.Module:
        if not self.hidden_dim:
            return nn.Linear(width, self.out_dim, bias=self.kind == SIGLIP)
        last = nn.Linear(self.hidden_dim, self.out_dim, bias=False)
        return nn.Sequential(nn.Linear(width, self.hidden_dim), nn.GELU(), last)


class TextTower(nn.Module):
    """`(N, L)` tokens to `(N, width)`: as SigLIP or CLIP pool them, or else their mean."""

    def __init__(self, spec: TextSpec) -> None:
        """With random weights."""
        super().__init__()
        with quiet_transformers() as transformers:
            config = transformers.AutoConfig.for_model(**spec.config)
            if spec.kind == SIGLIP:  # AutoModel does not list it.
                self.transformer = transformers.SiglipTextModel(config)
            else:
                self.transformer = transformers.AutoModel.from_config(config, dtype=torch.float32)
        self.width, self.pad_id = config.hidden_size, spec.tokenizer.pad_id
        self.takes_mean = spec.kind not in (SIGLIP, CLIP)
        if spec.kind == SIGLIP:
            self.transformer.head = nn.Identity()  # It is the text projection.
        elif hasattr(self.transformer, "pooler"):
            self.transformer.pooler = None

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.takes_mean:
            return self.transformer(input_ids=tokens).pooler_output
        is_text, dtype = tokens != self.pad_id, self.transformer.dtype
        # In this form, transformers takes the mask as it is, and reads nothing from the device.
        mask = (~is_text)[:, None, None].to(dtype) * torch.finfo(torch.float16).min
        states = self.transformer(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * is_text[..., None]).sum(1) / is_text.sum(1, keepdim=True).clamp(min=1)


def projected(tower: nn.Module, projection: nn.Module) -> nn.Module:
    """Shares their weights."""
    return nn.Sequential(OrderedDict(tower=tower, projection=projection))


@dataclass(frozen=True)
class TextWeights:
    """What a two-tower model has beside its image backbone, under a checkpoint's names."""

    spec: TextSpec
    tensors: dict[str, Tensor]

    @classmethod
    def among(cls, spec: TextSpec, tensors: dict[str, Tensor]) -> Self:
        parts = (TOWER, IMAGE_HEAD, TEXT_HEAD, SCALE, BIAS)
        return cls(spec, {key: value for key, value in tensors.items() if key.startswith(parts)})

    @classmethod
    def of_file(cls, spec: TextSpec, stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], Self]:
        """With the image backbone's tensors."""
        trunk = {key: value for key, value in stored.items() if key.startswith(_TRUNK)}
        ours = with_prefixes(stored, {name: prefix for prefix, name in _IN_FILES.items()})
        return with_prefixes(trunk, {_TRUNK: ""}), cls.among(spec, ours)

    def for_file(self, backbone: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_prefixes(backbone, {"": _TRUNK}) | with_prefixes(self.tensors, _IN_FILES)

    def digest(self) -> str:
        return digest_of_tensors(self.tensors, self.spec.saved())

    def image_projection(self, dtype: torch.dtype) -> nn.Module:
        first = self.tensors.get(f"{IMAGE_HEAD}{'0.' if self.spec.hidden_dim else ''}weight")
        if first is None:
            return nn.Identity()
        with torch.random.fork_rng(devices=[]):
            return self.load_into(self.spec.image_projection(first.shape[1]).to(dtype), IMAGE_HEAD)

    def projected_tower(self, dtype: torch.dtype) -> nn.Module:
        """In eval mode."""
        with torch.random.fork_rng(devices=[]):
            tower = TextTower(self.spec).to(dtype)
            projection = self.spec.text_projection(tower.width).to(dtype)
        return projected(self.load_into(tower, TOWER), self.load_into(projection, TEXT_HEAD)).eval()

    def load_into(self, module: nn.Module, prefix: str) -> nn.Module:
        if missing := [key for key in module.state_dict() if prefix + key not in self.tensors]:
            raise UserError(
                f"This two-tower model lacks {len(missing)} of its weights, such as "
                f"{prefix}{missing[0]}. Restore its file."
            )
        module.load_state_dict({key: self.tensors[prefix + key] for key in module.state_dict()})
        return module


def with_prefixes(tensors: dict[str, Tensor], prefixes: dict[str, str]) -> dict[str, Tensor]:
    """In each name, the first of the old prefixes that fits gives way to its new one."""

    def renamed(key: str) -> str:
        old = next(filter(key.startswith, prefixes), None)
        return key if old is None else prefixes[old] + key.removeprefix(old)

    return {renamed(key): value for key, value in tensors.items()}


def digest_of_tensors(tensors: dict[str, Tensor], meta: Any) -> str:
    digest = hashlib.sha256(json.dumps(meta, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """It would warn of heads that we leave out on purpose."""
    transformers = text_library("transformers")
    logging = transformers.utils.logging
    level, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if shows_bars:
            logging.enable_progress_bar()
