"""Models that others have published: their names, and the folders of timm and transformers."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_ssl.config.fields import architecture_of
from dist_ssl.errors import Failure, UserError
from dist_ssl.models import dual_encoders
from dist_ssl.models.backbones import IMAGENET_MEAN, IMAGENET_STD, BackboneSpec, check_timm_name

CONFIG, WEIGHTS = "config.json", "model.safetensors"
PREPROCESSING, _OLDER_WEIGHTS = "preprocessor_config.json", "pytorch_model.bin"
OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
# The files of a model's folder that are read. Of the weights, the first that is there.
DESCRIPTIONS = (CONFIG, PREPROCESSING, dual_encoders.TOKENIZER)
WEIGHTS_NAMES = (WEIGHTS, OPEN_CLIP_WEIGHTS, _OLDER_WEIGHTS)
# Only these are asked of the hub, since a mistyped `runs/a` looks like a name too.
_OF_TRANSFORMERS = re.compile(r"facebook/dinov2-[\w-]+|microsoft/resnet-\d+")
_IN_TIMM = {
    r"facebook/dino-vit([sb])(8|16)": "vit_{size}_patch{1}_224.dino",
    r"facebook/dinov3-vit([sbl])16-pretrain-(\w+)": "vit_{size}_patch16_dinov3.{1}",
    r"facebook/vit-mae-(b|l)(?:ase|arge)": "vit_{size}_patch16_224.mae",
}
_PUBLISHERS = ("facebook/", "microsoft/", "google/", "openai/")
# What the names of pretrained models begin with.
HUBS = ("timm/", *_PUBLISHERS)
_SIZES = {"s": "small", "b": "base", "l": "large"}
_DINOV2_WIDTHS = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
_RESNETS = {
    ("basic", 2, 2, 2, 2): 18,
    ("basic", 3, 4, 6, 3): 34,
    ("bottleneck", 2, 2, 2, 2): 26,
    ("bottleneck", 3, 4, 6, 3): 50,
    ("bottleneck", 3, 4, 23, 3): 101,
    ("bottleneck", 3, 8, 36, 3): 152,
}


def timm_spec(backbone: str) -> BackboneSpec | None:
    """The size and normalisation that timm records for `timm/NAME`, or for a ResNet's name."""
    import timm

    published = timm.models.get_pretrained_cfg(check_timm_name(backbone))
    if published is None:
        return None
    size = min(published.input_size[1:])
    return BackboneSpec(backbone, size, {}, tuple(published.mean), tuple(published.std))


def architecture(backbone: str) -> str:
    """The name under which `model.backbone` is built."""
    name = dual_encoders.timm_name(architecture_of(backbone))
    if name.startswith(_PUBLISHERS):
        raise UserError(f"model.backbone: {_unknown(name)}")
    return name


def fetch_folder(name: str) -> Path:
    """For a name that is no path and not timm's."""
    if not (_OF_TRANSFORMERS.fullmatch(name) or dual_encoders.is_name(name)):
        raise UserError(_unknown(name))
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=[*DESCRIPTIONS, WEIGHTS]))
        if not weights_in(folder):  # Some of OpenAI's have only the older kind.
            snapshot_download(name, allow_patterns=[_OLDER_WEIGHTS])
        return folder
    except Exception as error:  # The hub's client and its transport each have their own.
        raise not_fetched(name, error) from None


def not_fetched(name: str, error: Exception) -> Failure:
    return Failure(
        f"Could not get the weights of {name} from huggingface.co: {error}\n"
        f"For nodes without internet, run `dist-ssl export {name} FOLDER/` elsewhere, and give "
        "that folder in place of the name, or as model.init."
    )


def _unknown(name: str) -> str:
    for pattern, theirs in _IN_TIMM.items():
        if found := re.fullmatch(pattern, name):
            twin = theirs.format(*found.groups(), size=_SIZES[found[1]])
            return f"{name} is for transformers. Give its name in timm: timm/{twin}."
    return (
        f"{name} does not exist. Give a run folder, a checkpoint, an export, or a pretrained "
        "model's name: timm/NAME, facebook/dinov2-SIZE, microsoft/resnet-DEPTH, "
        "google/siglip-SIZE-patchP-SIDE or openai/clip-vit-SIZE-patchP."
    )


def weights_in(folder: Path) -> Path | None:
    """The weights file, if this is a model's folder as the hub has them."""
    files = (folder / name for name in WEIGHTS_NAMES)
    return next((file for file in files if file.is_file() and (folder / CONFIG).is_file()), None)


def spec_of_folder(folder: Path) -> BackboneSpec | None:
    """The timm model that gives the same features, if we know one. Names no code to import."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if "pretrained_cfg" in config:
            return _of_timm(config)
        spec = _of_transformers(config)
        if spec and (folder / PREPROCESSING).is_file():
            pixels = json.loads((folder / PREPROCESSING).read_bytes())
            mean, std = pixels.get("image_mean", spec.mean), pixels.get("image_std", spec.std)
            return replace(spec, mean=tuple(mean), std=tuple(std))
        return spec
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"The JSON files in {folder} do not describe a model ({error!r}). Restore them, or "
            "give the weights file itself, with model.backbone."
        ) from None


def _of_timm(config: dict[str, Any]) -> BackboneSpec:
    meta, args = config["pretrained_cfg"], dict(config.get("model_args") or {})
    for key in ("img_size", "in_chans", "num_classes"):
        args.pop(key, None)
    mean, std = meta.get("mean", IMAGENET_MEAN), meta.get("std", IMAGENET_STD)
    size = min(meta["input_size"][1:])
    return BackboneSpec(f"timm/{config['architecture']}", size, args, tuple(mean), tuple(std))


def _of_transformers(config: dict[str, Any]) -> BackboneSpec | None:
    kind = config.get("model_type")
    if kind in dual_encoders.KINDS:
        return dual_encoders.backbone_spec(config)
    if kind in ("dinov2", "dinov2_with_registers"):
        width, registers = config["hidden_size"], "" if kind == "dinov2" else "_reg4"
        # The number of heads shows in no tensor's shape.
        if width in _DINOV2_WIDTHS and config["num_attention_heads"] * 64 == width:
            name = f"timm/vit_{_DINOV2_WIDTHS[width]}_patch14{registers}_dinov2"
            return BackboneSpec(name, config["image_size"])
    # Nor do the places of the strides.
    if kind == "resnet" and not any(value for key, value in config.items() if "downsample" in key):
        depth = _RESNETS.get((config["layer_type"], *config["depths"]))
        return BackboneSpec(f"timm/resnet{depth}", 224) if depth else None
    return None
