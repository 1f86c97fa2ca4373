"""Two towers as a folder: for transformers if they came from there, and else for open_clip."""

from typing import Any

import safetensors.torch

from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.opening import Model, centre_crop
from dist_ssl.evaluation.trained.timm_folder import as_json, timm_config, write_files
from dist_ssl.models import dual_encoders, published
from dist_ssl.models.patches import outline
from dist_ssl.models.text import BIAS, IMAGE_HEAD, TextSpec, TextWeights
from dist_ssl.storage.store import Store

# open_clip builds a tower by its config's class, and goes by the type only to find its parts.
_TYPES_IN_OPEN_CLIP = {
    **{kind: kind for kind in ("bert", "roberta", "xlm-roberta", "modernbert")},
    "mpnet": "bert",
}
_CARD = """\
---
library_name: {library}
pipeline_tag: zero-shot-image-classification
tags: [{library}, dist-ssl]
---

# Images and texts in one space

Two towers, exported by dist-ssl. They take images at {size} px, and texts of up to {length} tokens.

```python
{code}
```

dist-ssl scores and embeds with {cut}, scaled bilinearly.
`dist_ssl.load_backbone("FOLDER")` gives the image tower together with that exact preprocessing.
{note}
Weights that began from another model's are subject to that model's licence.
"""
_CODE = {
    "open_clip": """\
import open_clip

model, _, preprocess = open_clip.create_model_and_transforms("local-dir:FOLDER")
tokenizer = open_clip.get_tokenizer("local-dir:FOLDER")""",
    "transformers": """\
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained("FOLDER"), AutoProcessor.from_pretrained("FOLDER")
inputs = processor(text=texts, images=images, padding="max_length", return_tensors="pt")""",
}
_IF_MOVED = """
If you move this folder, write its new place as `hf_model_name` in `open_clip_config.json`.
"""


def write_two_towers(model: Model, text: TextWeights, folder: Store) -> None:
    spec, cutter = text.spec, centre_crop(model.spec, model.weights.fit)
    if not model.spec.pixels.photos:
        raise _only_as_a_file("images other than 8-bit photos")
    library = "transformers" if spec.published else "open_clip"
    files = (
        _for_transformers(model, text) if spec.published else _for_open_clip(model, text, folder)
    )
    card = _CARD.format(
        library=library,
        size=model.spec.size,
        length=spec.tokenizer.length,
        code=_CODE[library],
        cut=f"the centre of an image whose short side is {cutter.short_side} px"
        if cutter.fit == "crop"
        else f"the whole image, {'padded' if cutter.fit == 'pad' else 'stretched'} to a square",
        note="" if spec.published or spec.hub_name else _IF_MOVED,
    )
    # The config comes last, since it is what makes the folder a model.
    write_files({**_tokenizer_files(spec), "README.md": card.encode(), **files}, folder)


def _tokenizer_files(spec: TextSpec) -> dict[str, bytes]:
    tokenizer = spec.tokenizer
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": tokenizer.length,
        "pad_token": tokenizer.ready().id_to_token(tokenizer.pad_id),
    }
    if spec.published:
        config["model_input_names"] = ["input_ids"]  # SigLIP was trained with no mask.
    return {
        dual_encoders.TOKENIZER: tokenizer.definition.encode(),
        "tokenizer_config.json": as_json(config),
    }


def _for_transformers(model: Model, text: TextWeights) -> dict[str, bytes]:
    spec, config = model.spec, dict(text.spec.published or {})
    config["vision_config"] = config.get("vision_config", {}) | {"image_size": spec.size}
    config.pop("vision_config_dict", None)  # An older copy, which would win.
    is_siglip, square = config["model_type"] == "siglip", {"height": spec.size, "width": spec.size}
    preprocessing = {
        "image_processor_type": "SiglipImageProcessor" if is_siglip else "CLIPImageProcessor",
        "image_mean": spec.mean,
        "image_std": spec.std,
        **({"size": square} if is_siglip else {"size": spec.size, "crop_size": square}),
    }
    tensors = dual_encoders.in_their_layout(model.weights.tensors, text)
    return {
        published.WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
        published.PREPROCESSING: as_json(preprocessing),
        published.CONFIG: as_json(config),
    }


def _for_open_clip(model: Model, text: TextWeights, folder: Store) -> dict[str, bytes]:
    spec, fit = text.spec, model.weights.fit
    if spec.hidden_dim:
        raise _only_as_a_file("projections with a hidden layer")
    if spec.kind not in _TYPES_IN_OPEN_CLIP:
        raise _only_as_a_file(f"a text tower of the type {spec.kind}")
    timm = timm_config(model.spec, fit)
    trunk = outline(model.spec)
    if trunk and trunk.num_features != text.tensors[f"{IMAGE_HEAD}weight"].shape[1]:
        raise _only_as_a_file(f"the layers after the pooling of {model.spec.name}")
    towers = {
        "embed_dim": spec.out_dim,
        "custom_text": True,
        **({"init_logit_bias": -10.0} if BIAS in text.tensors else {}),
        "vision_cfg": {
            "image_size": model.spec.size,
            "timm_model_name": timm["architecture"],
            "timm_model_kwargs": timm["model_args"],
            "timm_model_pretrained": False,
            "timm_pool": "",
            "timm_proj": "linear",
        },
        "text_cfg": {
            "context_length": spec.tokenizer.length,
            # open_clip reads a config from there, and never looks for one in the folder.
            "hf_model_name": spec.hub_name or str(folder.place()),
            "hf_tokenizer_name": spec.hub_name or str(folder.place()),
            "hf_model_config": spec.config | {"model_type": _TYPES_IN_OPEN_CLIP[spec.kind]},
            "hf_model_pretrained": False,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
        },
    }
    preprocessing = {
        "mean": model.spec.mean,
        "std": model.spec.std,
        "interpolation": "bilinear",
        "resize_mode": {"crop": "shortest", "pad": "longest", "stretch": "squash"}[fit],
    }
    return {
        published.OPEN_CLIP_WEIGHTS: model.weights.as_bytes(model.preprocess.describe()),
        "open_clip_config.json": as_json({"model_cfg": towers, "preprocess_cfg": preprocessing}),
        published.CONFIG: as_json(spec.config),
    }


def _only_as_a_file(what: str) -> UserError:
    return UserError(
        f"open_clip and transformers could not use a folder with {what}. Export to a file whose "
        "name ends in .safetensors or .onnx."
    )
