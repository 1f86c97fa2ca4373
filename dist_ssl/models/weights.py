"""A backbone's weights with its preprocessing: our safetensors files, and other people's files."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.errors import UserError
from dist_ssl.files import write_atomically
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.first_layer import with_channels
from dist_ssl.runs import checkpoints, folder

# One key, because safetensors writes several in no fixed order. Version 2 has `pixels`.
METADATA_KEY, VERSION = "dist_ssl", 2
_CLASSIFIERS = ("fc.", "head.", "classifier.", "heads.", "head_dist.")


@dataclass
class Weights:
    tensors: dict[str, Tensor]
    # None for a file that we did not write.
    spec: BackboneSpec | None = None
    fit: str = "crop"
    # A run's config may name a class to import, as it did for `train`. A weights file may not.
    from_run: bool = False

    @classmethod
    def of_checkpoint(cls, checkpoint: checkpoints.Checkpoint) -> Self:
        """The backbone that the method evaluates: its teacher's, for DINO."""
        tensors = safetensors.torch.load(checkpoint.files[checkpoints.MODEL])
        state = checkpoint.state
        spec = spec_from_json(state["backbone"])
        return cls(
            _under(f"{state['evaluated']}.", tensors), spec, state["config"]["eval"]["fit"], True
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a run folder, a checkpoint or a file. No code in a file is ever run or imported."""
        if path.is_dir():
            if checkpoints.saved(path) or not (path / folder.BACKBONE).exists():
                return cls.of_checkpoint(checkpoints.read_newest(path, [checkpoints.MODEL]))
            path /= folder.BACKBONE
        if not path.exists():
            raise UserError(f"The weights {path} do not exist.")
        if path.suffix != ".safetensors":
            return cls(_read_torch_file(path))
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                about = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
        except (safetensors.SafetensorError, ValueError) as error:
            raise UserError(f"{path} is not a whole safetensors file: {error}.") from None
        if about is None:
            return cls(tensors)
        if about["version"] > VERSION:
            raise UserError(f"{path} was written by a newer dist-ssl. Upgrade to use it.")
        return cls(tensors, spec_from_json(about), about["fit"])

    def write(self, path: Path, description: dict[str, Any]) -> None:
        about = json.dumps({"version": VERSION, **description})
        write_atomically(path, safetensors.torch.save(self.tensors, {METADATA_KEY: about}))

    def load_into(
        self,
        backbone: nn.Module,
        origin: str,
        prefix: str | None = None,
        channels: int | None = None,
    ) -> None:
        """Every weight must match by name and shape. Only a classifier may be left over.

        With `channels`, the filters that take the image are adapted to that many.
        """
        wanted = backbone.state_dict()
        if prefix is None:
            prefix = _find_prefix(self.tensors, wanted, origin)
        given = _under(prefix, self.tensors)
        # Files from before this counter existed lack it, and it takes no part in the mathematics.
        given = {
            key: it for key, it in wanted.items() if key.endswith("num_batches_tracked")
        } | given
        for key in given.keys() & wanted.keys() if channels else ():
            ours, theirs = wanted[key].shape, given[key].shape
            if len(ours) == len(theirs) == 4 and ours[1] == channels != theirs[1]:
                given[key] = with_channels(given[key], ours[1])
        problems = {
            "missing": [key for key in wanted if key not in given],
            "unexpected": [k for k in given if k not in wanted and not k.startswith(_CLASSIFIERS)],
            "of another shape": [
                k for k in wanted if k in given and given[k].shape != wanted[k].shape
            ],
        }
        if any(problems.values()):
            lines = [
                f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' * (len(keys) > 3)})"
                for kind, keys in problems.items()
                if keys
            ]
            raise UserError(
                f"The weights in {origin} do not match model.backbone: {'; '.join(lines)}. "
                "Choose the backbone and views.size that they were made for."
            )
        backbone.load_state_dict({key: given[key] for key in wanted})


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
    return {key.removeprefix(prefix): it for key, it in tensors.items() if key.startswith(prefix)}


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


def _read_torch_file(path: Path) -> dict[str, Tensor]:
    try:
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
