"""A model as a folder that timm opens, and that can be uploaded to the hub as it is."""

import json
import math
from dataclasses import replace
from typing import Any

import torch

from dist_ssl.console import counted
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.opening import Model, centre_crop
from dist_ssl.models import published
from dist_ssl.models.backbones import BackboneSpec, build_backbone, is_torchvision_resnet
from dist_ssl.models.patches import at_any_size, outline
from dist_ssl.models.task_heads import HeadSpec
from dist_ssl.runs import checkpoints
from dist_ssl.runs.status import read_status
from dist_ssl.storage.store import Store

_AS_A_FILE = "Export to a file whose name ends in .safetensors or .onnx."
_CROP_MODES = {"crop": "center", "pad": "border", "stretch": "squash"}
_CARD = """\
---
library_name: timm
pipeline_tag: {pipeline}
tags: [timm, dist-ssl]
---

# {architecture} {title}

{what}, exported by dist-ssl. It takes {channels} at {size} px{other_sizes}.

```python
import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:OWNER/NAME"
```

{preprocessing}

`dist_ssl.load_backbone("FOLDER")` gives the backbone together with its exact preprocessing.

Weights that began from another model's are subject to that model's licence.
"""
_FEATURES = {
    "pipeline": "image-feature-extraction",
    "title": "image features",
    "what": "A backbone without a classifier",
}
_CLASSIFIER = {
    "pipeline": "image-classification",
    "title": "image classifier",
    "what": "A classifier of the `label_names` in `config.json`",
}
_FOR_PHOTOS = """\
`timm.data.create_transform(**timm.data.resolve_model_data_config(model))` prepares an RGB image."""
_FOR_OTHER_PIXELS = """\
timm's transforms do not suit its images. Each channel's range maps to 0 and 1 before `mean` and
`std` apply. The ranges are under `pixels`, in the `dist_ssl` metadata of `model.safetensors`."""


def write_folder(model: Model, folder: Store) -> None:
    weights, head, words = model.weights, model.weights.head, _FEATURES
    if head and head.spec.classes.masks:
        raise UserError(f"timm has no place for the head of a segmenter. {_AS_A_FILE}")
    config = timm_config(model.spec, weights.fit)
    if head:
        weights = replace(weights, head=replace(head, prefix=_classifier_prefix(model, head.spec)))
        names = list(head.spec.classes.names)
        config |= {"num_classes": len(names), "label_names": names}
        config["pretrained_cfg"]["num_classes"] = len(names)
        words = _CLASSIFIER
    card = _CARD.format(
        **words,
        architecture=config["architecture"],
        channels=counted(model.spec.pixels.channels, "channel"),
        size=model.spec.size,
        other_sizes=", or at any other size" if "dynamic_img_pad" in config["model_args"] else "",
        preprocessing=_FOR_PHOTOS if model.spec.pixels.photos else _FOR_OTHER_PIXELS,
    )
    files = {
        published.WEIGHTS: weights.as_bytes(model.preprocess.describe()),
        "README.md": card.encode(),
        published.CONFIG: as_json(config),  # Last, since it is what makes the folder a model.
    }
    write_files(files, folder)


def _classifier_prefix(model: Model, head: HeadSpec) -> str:
    """What the names of timm's own classifier begin with, if that is a linear layer as ours is."""
    spec = _in_timm(model.spec)
    stock: Any = outline(replace(spec, args=spec.args | {"num_classes": len(head.classes)}))
    added = sorted(stock.state_dict().keys() - model.weights.tensors.keys())
    layer = added[0].rpartition(".")[0]
    is_one_layer = added == [f"{layer}.bias", f"{layer}.weight"]
    if not is_one_layer or stock.get_submodule(layer).weight.shape[1:] != (head.width,):
        raise UserError(f"timm's classifier for {spec.name} is not one linear layer. {_AS_A_FILE}")
    return f"{layer}."


def as_json(config: dict[str, Any]) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def write_files(files: dict[str, bytes], folder: Store) -> None:
    """Changes no file that is there. The same export again completes one that was cut short."""
    there = folder.list()
    if checkpoints.are_in(folder) or read_status(folder):
        raise UserError(f"{folder} is a run's folder. Export to a folder of its own.")
    for name, content in files.items():
        if {name, f"{name}/"} & there.keys() and folder.get(name) != content:
            taken = folder.place(name)
            raise UserError(f"{taken} exists, and would be overwritten. Export to a new folder.")
    for name, content in files.items():
        if name not in there:
            folder.put(name, content)


def timm_config(ours: BackboneSpec, fit: str) -> dict[str, Any]:
    spec = at_any_size(_in_timm(ours))
    with torch.device("meta"):
        stock: Any = build_backbone(spec)
    args = {"img_size": spec.size, **spec.args}
    if outline(replace(spec, args=args)) is None:
        args = spec.args
    channels, usual = spec.pixels.channels, stock.pretrained_cfg
    meta = {
        "input_size": [channels, spec.size, spec.size],
        "fixed_input_size": usual["fixed_input_size"] and not args.get("dynamic_img_size"),
        "interpolation": "bilinear",
        "crop_pct": _crop_share(spec) if fit == "crop" else 1.0,
        "crop_mode": _CROP_MODES[fit],
        "mean": spec.mean,
        "std": spec.std,
        "num_classes": 0,
        "classifier": usual.get("classifier"),
        # Older versions of timm take the layer that is named here for an RGB one, and convert it.
        "first_conv": usual.get("first_conv") if channels == 3 else None,
    }
    return {
        "architecture": spec.name.removeprefix("timm/").partition(".")[0],
        "num_classes": 0,
        "model_args": {"in_chans": channels, **args},
        "pretrained_cfg": meta,
    }


def _in_timm(spec: BackboneSpec) -> BackboneSpec:
    """Without credentials. timm's ResNets have torchvision's layout and names."""
    args = spec.saved()["args"]
    if spec.name.startswith("timm/"):
        return replace(spec, args=args)
    args.pop("zero_init_residual", None)
    if is_torchvision_resnet(spec.name) and spec.name != "resnet18_cifar" and not args:
        return replace(spec, name=f"timm/{spec.name}", args={})
    given = f", with model.args.{next(iter(args))}" if args else ""
    raise UserError(
        f"timm cannot build {spec.name}{given}, so it could not open such a folder. {_AS_A_FILE}"
    )


def _crop_share(spec: BackboneSpec) -> float:
    """timm divides the size by this, and rounds down."""
    short_side = centre_crop(spec, "crop").short_side
    share = spec.size / short_side
    return share if spec.size / share >= short_side else math.nextafter(share, 0)
