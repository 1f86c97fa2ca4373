"""How an `embed` folder knows the model that made its vectors."""

import hashlib
from typing import Any

import safetensors.torch

from dist_ssl.evaluation.trained.opening import Model
from dist_ssl.files import digest_of
from dist_ssl.models.text import digest_of_tensors
from dist_ssl.runs import checkpoints


def identity(model: Model) -> dict[str, Any]:
    """For the record of a job. `weights` is for going on with it, and `features` for searches."""
    origin, spec = model.source.origin, model.spec
    if not isinstance(model.source.ours, checkpoints.Checkpoint):
        origin += f" at views.size={spec.size}"
    return {
        "checkpoint": origin,
        "weights": _of_weights(model),
        "features": _of_features(model),
        "backbone": spec.saved(),
    }


def is_model_of(job: dict[str, Any], model: Model) -> bool:
    if "features" in job:
        return job["features"] == _of_features(model)
    return job["weights"] == _of_weights(model)  # Up to version 2.


def _of_weights(model: Model) -> str:
    if isinstance(ours := model.source.ours, checkpoints.Checkpoint):
        return hashlib.sha256(ours.files[checkpoints.MODEL]).hexdigest()
    digest = hashlib.sha256(safetensors.torch.save(model.weights.tensors))
    digest.update(_of_the_rest(model).encode())
    return digest.hexdigest()


def _of_features(model: Model) -> str:
    """The same for a run and its export, and on machines that round resampled positions apart."""
    tensors = model.weights.tensors
    kept = {name: tensor for name, tensor in tensors.items() if "pos_embed" not in name}
    return digest_of_tensors(kept, _of_the_rest(model))


def _of_the_rest(model: Model) -> str:
    """Of all but the backbone's weights that decides the features."""
    spec, text = model.spec, model.weights.text
    pixels: list[Any] = [spec.mean, spec.std, spec.pixels.bands, spec.pixels.ranges]
    # Version 2 knew none of these.
    pixels += filter(None, [spec.pixels.span, spec.pixels.per_file, spec.pixels.ceilings])
    return digest_of([spec.size, spec.saved()["args"], pixels]) + (text.digest() if text else "")
