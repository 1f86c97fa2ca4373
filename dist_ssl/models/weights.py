"""A backbone's weights with its preprocessing: our safetensors files, and other people's files."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.config.releases import FORMAT_VERSION
from dist_ssl.errors import UserError
from dist_ssl.models import dual_encoders, published
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.first_layer import first_filters, of_channels, with_channels
from dist_ssl.models.layouts import SPARE_PARTS, in_timm_layout, wants_antialias
from dist_ssl.models.patches import resampled
from dist_ssl.models.task_heads import HeadSpec, HeadWeights
from dist_ssl.models.text import TextSpec, TextWeights
from dist_ssl.runs import checkpoints, folder

# One key, because safetensors writes several in no fixed order. Version 2 has `pixels`, version 3
# its `rules`, and version 4 may have a `head`.
VERSION = FORMAT_VERSION
# What training scripts save beside their weights, such as their arguments and learning rates.
_PASSED_OVER = (
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{a}.multiarray.{b}" for a in ("core", "_core") for b in ("scalar", "_reconstruct")),
)


@dataclass
class Weights:
    tensors: dict[str, Tensor]
    # None for a file that does not say what it is for.
    spec: BackboneSpec | None = None
    fit: str = "crop"
    # A run's config may name a class to import, as it did for `train`. A weights file may not.
    may_import: bool = False
    # Written by someone else, with no pixel format of its own.
    is_published: bool = False
    step: int | None = None
    # For each channel of the backbone that they go into: theirs for the same band, if any.
    own_channels: tuple[int | None, ...] | None = None
    # The rest of a two-tower model.
    text: TextWeights | None = None
    # That of a fine-tuned model.
    head: HeadWeights | None = None

    @classmethod
    def of_checkpoint(cls, checkpoint: checkpoints.Checkpoint) -> Self:
        """The backbone that the method evaluates: its teacher's, for DINO."""
        tensors = safetensors.torch.load(checkpoint.files[checkpoints.MODEL])
        state = checkpoint.state
        spec = spec_from_json(state["backbone"])
        evaluated, fit = _under(f"{state['evaluated']}.", tensors), state["config"]["eval"]["fit"]
        text = None
        if "text" in state:
            text = TextWeights.among(TextSpec.from_json(state["text"]), tensors)
        weights = cls(evaluated, spec, fit, may_import=True, step=checkpoint.step, text=text)
        if "head" in state:
            head = _under("method.head.", tensors)
            weights.head = HeadWeights(HeadSpec.from_json(state["head"]), head)
        return weights

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a run, a checkpoint, a model's folder or a file. Runs and imports no code."""
        file = weights_file(path)
        if file is None:
            return cls.of_checkpoint(checkpoints.read_newest(path, [checkpoints.MODEL]))
        if not file.exists():
            raise UserError(f"The weights {file} do not exist.")
        is_safetensors = file.suffix == ".safetensors"
        tensors, meta = _read_safetensors(file) if is_safetensors else (_read_pickle(file), None)
        if meta is None:
            is_model = file == published.weights_in(path)
            return cls._of_folder(path, tensors) if is_model else cls(tensors, is_published=True)
        if meta["version"] > VERSION:
            raise UserError(f"{file} was written by a newer dist-ssl. Upgrade to use it.")
        text = head = None
        if "text" in meta:
            tensors, text = TextWeights.of_file(TextSpec.from_json(meta["text"]), tensors)
        if "head" in meta:
            tensors, head = HeadWeights.of_file(meta["head"], tensors)
        spec, step = spec_from_json(meta), meta.get("step")
        return cls(tensors, spec, meta["fit"], step=step, text=text, head=head)

    @classmethod
    def _of_folder(cls, path: Path, tensors: dict[str, Tensor]) -> Self:
        spec = published.spec_of_folder(path)
        config = json.loads((path / published.CONFIG).read_bytes())
        if config.get("model_type") not in dual_encoders.KINDS:
            return cls(tensors, spec, is_published=True)
        text = dual_encoders.read_text(path, config, tensors)
        return cls(dual_encoders.vit_in_timm_layout(tensors), spec, is_published=True, text=text)

    @property
    def fit_of_head(self) -> str:
        """A mask covers the whole image."""
        return "stretch" if self.head and self.head.spec.classes.masks else self.fit

    def as_bytes(self, description: dict[str, Any]) -> bytes:
        meta, tensors = {"version": VERSION, **description}, self.tensors
        if self.text:
            meta["text"], tensors = self.text.spec.saved(), self.text.for_file(tensors)
        if self.head:
            meta["head"], of_head = self.head.for_file()
            tensors = tensors | of_head
        return safetensors.torch.save(tensors, {folder.METADATA_KEY: json.dumps(meta)})

    def load_into(
        self,
        backbone: nn.Module,
        origin: str,
        prefix: str | None = None,
        channels: int | None = None,
    ) -> None:
        """Every weight must match by name and shape. Only classifiers and heads may be left over.

        A ViT's positions are resampled to its grid. With `channels`, the filters that take the
        image are adapted to that many.
        """
        wanted = backbone.state_dict()

        def part(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            found = _find_prefix(tensors, wanted, origin) if prefix is None else prefix
            return _under(found, tensors)

        given = part(self.tensors)
        # The names as they are come first: the backbone may be the very class that wrote them.
        if wanted.keys() - given.keys():
            given = max(
                given,
                part(in_timm_layout(self.tensors)),
                key=lambda names: len(wanted.keys() & names),
            )
        # Files from before this counter existed lack it, and it takes no part in the mathematics.
        given = {
            key: tensor for key, tensor in wanted.items() if key.endswith("num_batches_tracked")
        } | given
        if self.own_channels and (first := first_filters(backbone)) in given:
            given[first] = of_channels(given[first], self.own_channels)
        for key in given.keys() & wanted.keys():
            ours, theirs = wanted[key].shape, given[key].shape
            owner, _, name = key.rpartition(".")
            if name == "pos_embed" and ours != theirs:
                vit, antialias = backbone.get_submodule(owner), wants_antialias(self.tensors)
                given[key] = resampled(given[key], vit, antialias=antialias)
            elif len(ours) == len(theirs) == 4 and ours[1] == channels != theirs[1]:
                given[key] = with_channels(given[key], ours[1])
        problems = {
            "missing": [key for key in wanted if key not in given],
            "unexpected": [k for k in given if k not in wanted and not k.startswith(SPARE_PARTS)],
            "of another shape": [
                k for k in wanted if k in given and given[k].shape != wanted[k].shape
            ],
        }
        if any(problems.values()):
            lines = [
                f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
                for kind, keys in problems.items()
                if keys
            ]
            raise UserError(
                f"The weights in {origin} do not match model.backbone: {'; '.join(lines)}. "
                f"{_way_out(self.spec, self.tensors)}"
            )
        backbone.load_state_dict({key: given[key] for key in wanted})


def weights_file(path: Path) -> Path | None:
    """The file that `path` is or holds. None for a folder that is read by its checkpoints."""
    if not path.is_dir():
        return path
    if checkpoints.saved(path) or (path / checkpoints.STATE).exists():
        return None
    final = path / folder.BACKBONE
    return published.weights_in(path) or (final if final.exists() else None)


def spec_from_json(fields: dict[str, Any]) -> BackboneSpec:
    mean, std = tuple(fields["mean"]), tuple(fields["std"])
    redacted = tuple(fields.get("redacted", ()))
    pixels = PixelFormat.from_json(fields.get("pixels"))
    return BackboneSpec(fields["name"], fields["size"], fields["args"], mean, std, redacted, pixels)


def host_copy(module: nn.Module) -> dict[str, Tensor]:
    """A state dict that later steps cannot change, in the layout that safetensors stores."""
    return {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in module.state_dict().items()
    }


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def _find_prefix(given: dict[str, Tensor], wanted: dict[str, Tensor], origin: str) -> str:
    """The prefix, such as `module.`, under which the most weights are found."""
    first = next(iter(wanted), "")
    candidates = [key.removesuffix(first) for key in given if f".{key}".endswith(f".{first}")]
    found = {prefix: sum(prefix + key in given for key in wanted) for prefix in candidates}
    best = [prefix for prefix in found if found[prefix] == max(found.values())]
    if len(best) > 1 and found[best[0]] > len(wanted) // 2:
        raise UserError(
            f"{origin} holds several backbones. Choose one with model.init_prefix: "
            f"{', '.join(map(repr, best))}."
        )
    return best[0] if best else ""


def _way_out(spec: BackboneSpec | None, tensors: dict[str, Tensor]) -> str:
    if spec:
        return f"Choose the one that they were made for: {spec.name} at views.size={spec.size}."
    if any(re.search(r"(^|\.)(embeddings|embedder)\.", key) for key in tensors):
        return (
            "They are in the layout of transformers. Its DINOv2 loads into "
            "timm/vit_SIZE_patch14_dinov2, and its ResNet into resnetDEPTH. Of any other model, "
            "take timm's edition: model.backbone=timm/NAME model.init=pretrained."
        )
    return "Choose the backbone and views.size that they were made for."


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return tensors, json.loads((file.metadata() or {}).get(folder.METADATA_KEY, "null"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} is not a whole safetensors file: {error}.") from None


class _Blank:
    """Is built in place of each object in `_PASSED_OVER`, so that not even its own code runs."""

    def __init__(self, *_: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals([(_Blank, name) for name in _PASSED_OVER]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise UserError(
            f"{path} is not a plain file of tensors: it is damaged, or opening it would run code. "
            "If you trust it, save its state dict as .safetensors."
        ) from None
    return _flatten(content, "")


def _flatten(content: Any, prefix: str) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix.removesuffix("."): content}
    items = content.items() if isinstance(content, dict) else ()
    return {k: v for key, item in items for k, v in _flatten(item, f"{prefix}{key}.").items()}
