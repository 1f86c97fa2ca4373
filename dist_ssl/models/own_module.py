"""A module that the user passes from Python. A run records what it is like, never how to get it."""

from typing import Any

from torch import nn

from dist_ssl.errors import UserError
from dist_ssl.files import digest_of

_PREFIX = "an object of class "
# What makes two layers differ without changing a shape. Adding one would refuse stored runs.
_OPTIONS = ("stride", "padding", "dilation", "kernel_size", "groups", "num_heads", "eps", "p")


def own_backbone_settings(backbone: nn.Module) -> dict[str, Any]:
    """Overrides that tie a run to `backbone`, so that a resume with another module is refused."""
    return {"model.backbone": _object_name(backbone), "model.args": {}}


def is_object_name(name: str) -> bool:
    return name.startswith(_PREFIX)


def check_is_like(backbone: nn.Module, recorded_name: str) -> None:
    """Its class may have been renamed since."""
    name = _object_name(backbone)
    if is_object_name(recorded_name) and name.split()[-1] != recorded_name.split()[-1]:
        raise UserError(
            f"The run was trained on {recorded_name}, and backbone= is {name}, with other layers. "
            "Build it as you did for training."
        )


def _object_name(backbone: nn.Module) -> str:
    if not isinstance(backbone, nn.Module):
        raise UserError(f"backbone= takes an instance of torch.nn.Module (got {backbone!r:.80}).")
    tensors = [*backbone.named_parameters(), *backbone.named_buffers()]
    if any(nn.parameter.is_lazy(tensor) for _, tensor in tensors):
        raise UserError("backbone= has lazy layers with no shape yet. Call it on one batch first.")
    layers = [
        [name, type(layer).__name__ if name else "", _options(layer)]
        for name, layer in backbone.named_modules()
    ]
    shapes = [[name, list(tensor.shape)] for name, tensor in tensors]
    return f"{_PREFIX}{type(backbone).__name__}, structure {digest_of([layers, shapes])[:8]}"


def _options(layer: nn.Module) -> dict[str, str]:
    values = {key: vars(layer).get(key) for key in _OPTIONS}
    return {
        key: repr(value) for key, value in values.items() if isinstance(value, int | float | tuple)
    }
