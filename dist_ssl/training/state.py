"""All that a resume needs, and its form in a checkpoint."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.data.views.growth import ViewSizes
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, UserError
from dist_ssl.models.blocks import parameters_by_block
from dist_ssl.models.task_heads import HeadWeights
from dist_ssl.models.text import TextWeights
from dist_ssl.models.weights import Weights, host_copy
from dist_ssl.runs import checkpoints
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.training.muon import weight_matrices
from dist_ssl.training.network import Blueprint, Network
from dist_ssl.training.parameter_groups import blocks_of_version_1, build_optimizer, typical_weight
from dist_ssl.training.schedule import Schedule


class Diverged(Failure):
    def __str__(self) -> str:
        return (
            f"The loss, gradient or weights were not finite at step {self.args[0]}; no checkpoint "
            "holds that state. Start a new run_dir from an earlier checkpoint with "
            "train.branch_from, and a lower optim.lr or an optim.clip_grad_norm."
        )


@dataclass
class Snapshot:
    """A copy on the host, which later steps cannot change."""

    step: int
    documents: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    diverged_at: int

    def check_finite(self) -> None:
        tensors = (tensor for file in self.tensors.values() for tensor in file.values())
        floats = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel())
        # Unlike isfinite, this needs no second tensor of the same size.
        if self.diverged_at or not all(
            torch.stack(tensor.aminmax()).isfinite().all() for tensor in floats
        ):
            raise Diverged(self.diverged_at or self.step)


class State:
    """The same on every rank. The order and the schedules follow from `step`."""

    def __init__(self, config: Config, blueprint: Blueprint, hardware: Hardware) -> None:
        self.config, self.spec = config, blueprint.spec
        self.network = network = Network(config, blueprint, hardware)
        if network.behaviour.decays_by_block:
            blocks = network.adapted.student.blocks()
        else:
            blocks = blocks_of_version_1(network.backbone)
        if network.text is not None:
            # Layer decay counts from each tower's last block.
            pairs = zip_longest(blocks[::-1], parameters_by_block(network.text)[::-1], fillvalue=())
            blocks = [[*of_images, *of_text] for of_images, of_text in pairs][::-1]
        dtype = torch.bfloat16 if hardware.precision == "bf16" else hardware.dtype
        self.optimizer = build_optimizer(
            blocks, network.method, config.optim, weight_matrices(network), dtype
        )
        # Of the starting weights, so it is saved. None without `optim.relative_lr`.
        self.weight_size = typical_weight(network.backbone) if self._is_relative else None
        self.step = 0
        self.bad_samples: set[int] = set()
        # False while a step has changed some of it and not the rest.
        self.is_whole = True
        # The first step whose loss or gradient was not finite, or 0. Kept on the device, so that
        # every step is checked and none waits for it.
        self.diverged_at = torch.zeros((), dtype=torch.int64, device=hardware.device)

    @property
    def _is_relative(self) -> bool:
        """The steps of SGD and LARS follow the weights' size in other ways."""
        return self.config.optim.relative_lr and self.config.optim.name not in ("sgd", "lars")

    def view_sizes(self, total_steps: int) -> ViewSizes:
        frozen = self.network.frozen_teacher
        return ViewSizes(
            self.network.sizes_by_stage,
            total_steps,
            self.config.views.main_crops,
            frozen.spec.size if frozen and frozen.sees_each_view else 0,
        )

    def weights(self) -> Weights:
        """A copy on the host, of what an export holds."""
        network, text = self.network, None
        if network.text_spec:
            text = TextWeights.among(network.text_spec, host_copy(network))
        backbone = host_copy(network.get_submodule(network.evaluated_name))
        head = HeadWeights(network.head.spec, host_copy(network.head)) if network.head else None
        return Weights(backbone, self.spec, self.config.eval.fit, text=text, head=head)

    def snapshot(self, schedule: Schedule, shards: dict[str, list[Any]]) -> Snapshot:
        moments = {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self._moments().items()
        }
        meta = {
            "format": checkpoints.FORMAT,
            "version": checkpoints.VERSION,
            "began_in": self.network.behaviour.version,
            "step": self.step,
            "total_steps": schedule.total_steps,
            "rewarms_at": schedule.rewarms_at,
            "weight_size": self.weight_size,
            "evaluated": self.network.evaluated_name,
            "backbone": self.spec.saved(),
            "config": self.config.saved(),
        }
        if frozen := self.network.frozen_teacher:
            meta["teacher"] = frozen.identity.saved()
        if text := self.network.text_spec:
            meta["text"] = text.saved()
        if head := self.network.head:
            meta["head"] = head.spec.saved()
        if classes := self.network.classes:
            meta["classes"] = classes.saved()
        data = {"shards": shards, "bad_samples": sorted(self.bad_samples)}
        return Snapshot(
            self.step,
            {checkpoints.STATE: meta, checkpoints.DATA: data},
            {checkpoints.MODEL: host_copy(self.network), checkpoints.OPTIMIZER: moments},
            int(self.diverged_at),
        )

    def take_networks(self, checkpoint: Checkpoint) -> None:
        """From its files, which only this rank need see."""
        try:
            self.network.load_state_dict(checkpoint.mapped(checkpoints.MODEL))
        except RuntimeError as error:
            raise UserError(
                f"The model's code has changed since {checkpoint.path}: {error}"
            ) from None
        if self._is_relative:
            # A branch that turns the setting on starts from the checkpoint's weights.
            saved_size = checkpoint.state.get("weight_size")
            self.weight_size = saved_size or typical_weight(self.network.backbone)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Its networks, step and optimizer."""
        self.take_networks(checkpoint)
        self.step, self.bad_samples = checkpoint.step, set(checkpoint.data["bad_samples"])
        if checkpoint.config().optim.name != self.config.optim.name:
            say(f"The optimizer is now {self.config.optim.name}, and starts with no momentum.")
            return
        saved = checkpoint.mapped(checkpoints.OPTIMIZER)
        self._make_moments({name: moment.dtype for name, moment in saved.items()})
        for name, moment in self._moments().items():
            moment.copy_(saved[name])

    def spread(self, world: World) -> None:
        """Give every rank the first one's, a tensor at a time. A collective."""
        if world.size == 1:
            return
        types = {name: moment.dtype for name, moment in self._moments().items()}
        self.step, self.bad_samples, self.weight_size, types = world.on_first(
            lambda: (self.step, self.bad_samples, self.weight_size, types)
        )
        if not world.is_first:
            self._make_moments(types)
        for tensors in (self.network.state_dict(), self._moments()):
            for name in sorted(tensors):
                dist.broadcast(tensors[name], 0, group=world.groups.device)

    def _moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self.network.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }

    def _make_moments(self, types: dict[str, torch.dtype]) -> None:
        parameters = dict(self.network.named_parameters())
        for name, dtype in types.items():
            parameter_name, _, key = name.rpartition("/")
            parameter = parameters[parameter_name]
            # Fused optimizers pair elements by their place in memory, so the layout must match.
            self.optimizer.state[parameter][key] = (
                parameter.new_empty((), dtype=dtype)
                if key == "step"
                else torch.empty_like(parameter)
            )
