"""All that a resume needs, and its form in a checkpoint."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.batch_norm import Turn, spread_batch_norm
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.errors import Failure, UserError
from dist_ssl.methods import build_method
from dist_ssl.models.backbones import BackboneSpec, build_backbone, feature_width
from dist_ssl.models.stochastic_depth import Pass, draw_depth_per_sample
from dist_ssl.models.weights import Weights, host_copy
from dist_ssl.runs import checkpoints
from dist_ssl.training.optimizers import build_optimizer


class Diverged(Failure):
    def __str__(self) -> str:
        return (
            f"The loss, gradient or weights were not finite at step {self.args[0]}; no checkpoint "
            "holds that state. Start a new run_dir from an earlier checkpoint with "
            "train.branch_from, and a lower optim.lr or an optim.clip_grad_norm."
        )


class Network(nn.Module):
    def __init__(
        self, config: Config, spec: BackboneSpec, initial: Weights | None, ranks: int
    ) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        sizes = config.views.sizes
        self.backbone = build_backbone(spec, several_sizes=len(set(sizes)) > 1)
        if initial:
            initial.load_into(self.backbone, str(config.model.init), config.model.init_prefix)
        self.method = build_method(config.method, feature_width(self.backbone, spec.name, sizes))
        if len(sizes) > 2 and not self.method.takes_small_crops:
            raise UserError(f"{config.method.name} takes two views. Set views.small_crops=0.")
        if config.model.freeze_patch_embedding:
            if not isinstance(embedding := getattr(self.backbone, "patch_embed", None), nn.Module):
                raise UserError(f"model.freeze_patch_embedding: {spec.name} has no patch_embed.")
            embedding.requires_grad_(False)
        self.current_pass = Pass()
        self.depth_draws = draw_depth_per_sample(self.backbone, self.current_pass)
        if ranks > 1:
            spread_batch_norm(self.backbone, self.current_pass)
            spread_batch_norm(self.method, Turn())
        self.teacher: nn.Module | None = None
        if self.method.teacher_momentum is not None:
            self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)

    @property
    def evaluated_name(self) -> str:
        return (
            "teacher" if self.method.evaluates_teacher and self.teacher is not None else "backbone"
        )

    @property
    def evaluated(self) -> nn.Module:
        return self.get_submodule(self.evaluated_name)


class State:
    """The same on every rank. The order and the schedules follow from `step`."""

    def __init__(
        self,
        config: Config,
        spec: BackboneSpec,
        initial: Weights | None,
        hardware: Hardware,
        ranks: int,
    ) -> None:
        self.config, self.spec = config, spec
        self.network = Network(config, spec, initial, ranks).to(hardware.device, hardware.dtype)
        for parameter in self.network.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        self.optimizer = build_optimizer(self.network.backbone, self.network.method, config.optim)
        self.step = 0
        self.bad_samples: set[int] = set()
        # The first step whose loss or gradient was not finite, or 0. Kept on the device, so that
        # every step is checked and none waits for it.
        self.diverged_at = torch.zeros((), dtype=torch.int64, device=hardware.device)

    def snapshot(
        self, total_steps: int, shards: dict[str, list[Any]]
    ) -> Callable[[], dict[str, bytes]]:
        """Copy the state now. The result makes a checkpoint's files later, on any thread."""
        model, diverged_at = host_copy(self.network), int(self.diverged_at)
        moments = {
            f"{name}/{key}": value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, parameter in self.network.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        data = {"shards": shards, "bad_samples": sorted(self.bad_samples)}
        about = {
            "format": checkpoints.FORMAT,
            "version": checkpoints.VERSION,
            "step": self.step,
            "total_steps": total_steps,
            "evaluated": self.network.evaluated_name,
            "backbone": asdict(self.spec),
            "config": self.config.saved(),
        }

        def encode() -> dict[str, bytes]:
            tensors = [*model.values(), *moments.values()]
            if diverged_at or not all(tensor.isfinite().all() for tensor in tensors):
                raise Diverged(diverged_at or about["step"])
            return {
                checkpoints.STATE: json.dumps(about, indent=1).encode(),
                checkpoints.DATA: json.dumps(data).encode(),
                checkpoints.MODEL: safetensors.torch.save(model),
                checkpoints.OPTIMIZER: safetensors.torch.save(moments),
            }

        return encode

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        try:
            self.network.load_state_dict(
                safetensors.torch.load(checkpoint.files[checkpoints.MODEL])
            )
        except RuntimeError as error:
            raise UserError(
                f"The model's code has changed since {checkpoint.path}: {error}"
            ) from None
        self.step = checkpoint.step
        self.bad_samples = set(checkpoint.data["bad_samples"])
        if checkpoint.config().optim.name != self.config.optim.name:
            say(f"The optimizer is now {self.config.optim.name}, and starts with no momentum.")
            return
        parameters = dict(self.network.named_parameters())
        for name, value in safetensors.torch.load(checkpoint.files[checkpoints.OPTIMIZER]).items():
            parameter_name, _, key = name.rpartition("/")
            parameter = parameters[parameter_name]
            self.optimizer.state[parameter][key] = _like(parameter, key, value)


def _like(parameter: Tensor, key: str, value: Tensor) -> Tensor:
    if key == "step":
        return value.to(parameter.device, copy=True)
    # Fused optimizers pair elements by their place in memory, so the layout must be the same.
    return torch.empty_like(parameter).copy_(value)
