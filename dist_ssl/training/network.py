"""A run's backbone, heads and teacher, built from its config."""

import copy
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import nn

from dist_ssl.config.fields import names_a_class
from dist_ssl.config.releases import Behaviour
from dist_ssl.config.schema import Config
from dist_ssl.console import counted
from dist_ssl.data.views.growth import sizes_by_stage
from dist_ssl.distributed.batch_norm import PassContext, spread_batch_norm
from dist_ssl.distributed.hardware import Hardware, is_out_of_memory
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.text import TextEncoder
from dist_ssl.methods import build_method
from dist_ssl.methods.base import Method, Networks
from dist_ssl.methods.needs import Needs
from dist_ssl.models.adapter import Backbone, Handling
from dist_ssl.models.backbones import BackboneSpec, build_backbone, feature_width
from dist_ssl.models.draws import mark_sequence_first
from dist_ssl.models.first_layer import keep_input_precision
from dist_ssl.models.heads import fuse_heads
from dist_ssl.models.modes import held_in_eval_mode
from dist_ssl.models.repeated_blocks import find_blocks, take_over_checkpointing
from dist_ssl.models.task_heads import Classes, Head
from dist_ssl.models.text import TOWER, TextTower, TextWeights, projected, with_prefixes
from dist_ssl.models.text_adapter import TextBackbone
from dist_ssl.models.tokens import is_plain_vit, patch_side, patches_overlap
from dist_ssl.models.traits import observe
from dist_ssl.models.weights import Weights
from dist_ssl.models.widths import widths_of
from dist_ssl.training.frozen_teacher import FrozenTeacher


@dataclass(frozen=True)
class Blueprint:
    """What a network is made from, beside the config."""

    spec: BackboneSpec
    weights: Weights | None = None
    # The user's own module, which is copied.
    module: nn.Module | None = None
    behaviour: Behaviour = field(default_factory=Behaviour)
    frozen_teacher: FrozenTeacher | None = None
    # For a method that takes captions. Parts that it has no tensors for start at random.
    text: TextWeights | None = None
    # For a method that takes classes, and for one that takes masks.
    classes: Classes | None = None


class Network(nn.Module):
    """Its state dict is a checkpoint's model. `adapted` is how a method sees the backbones."""

    def __init__(self, config: Config, blueprint: Blueprint, hardware: Hardware) -> None:
        super().__init__()
        hardware.seed(config.seed)
        self.needs, self.classes = Needs.of(config.method), blueprint.classes
        self.backbone = _backbone(config, blueprint)
        self.behaviour = behaviour = blueprint.behaviour
        held = held_in_eval_mode(self.backbone) if behaviour.inspects_backbone else []
        self.backbone.train()
        self.sizes_by_stage = sizes_by_stage(config.views, patch_side(self.backbone))
        sizes, name = [size for stage in self.sizes_by_stage for size in stage], blueprint.spec.name
        channels = blueprint.spec.pixels.channels
        self.width = width = feature_width(self.backbone, name, sizes, channels)
        self.method = _method(config, width, behaviour)
        self.method.suit(self.backbone, channels, sorted(set(sizes)))
        self.frozen_teacher = frozen = blueprint.frozen_teacher
        if frozen:
            own = widths_of(self.backbone, blueprint.spec, tokens=bool(frozen.widths.tokens))
            self.method.suit_frozen_teacher(own, frozen.widths)
        if self.classes and self.needs.classes:
            self.method.suit_classes(self.classes, self.backbone, blueprint.spec)
        self.text: TextTower | None = None
        self.adapted_text: TextBackbone | None = None
        self.text_spec = blueprint.text.spec if blueprint.text else None
        if blueprint.text:
            self._add_text(blueprint.text, config)
        if behaviour.keys_all_draws:
            mark_sequence_first(self)
        handling = _handling(self.backbone, config, blueprint, min(sizes), held)
        self.teacher: nn.Module | None = None
        teacher = None
        if self.method.teacher_momentum is not None:
            self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)
            teacher = Backbone(self.teacher, handling, hardware.seed, is_teacher=True)
        self.adapted = Networks(Backbone(self.backbone, handling, hardware.seed), teacher)
        is_our_method = type(self.method).__module__.startswith("dist_ssl.")
        # Our own heads draw nothing.
        self.keys_heads_draws = behaviour.keys_all_draws and not is_our_method
        # Then every rank runs the same operations in each step of a form, whatever the data.
        self.is_built_in = is_our_method and blueprint.module is None and not names_a_class(name)
        self._fixes_statistics = config.model.freeze_batch_norm
        spread_batch_norm(self.method, PassContext())
        fuse_heads(self.method)
        hardware.place(self)

    def _add_text(self, start: TextWeights, config: Config) -> None:
        self.text = tower = TextTower(start.spec)
        self.method.suit_text(start.spec, tower.width)
        if start.tensors:
            start.load_into(tower, TOWER)
        # Not strict: heads may be new, and `clip` has no use for SigLIP's bias.
        self.method.load_state_dict(with_prefixes(start.tensors, {"method.": ""}), strict=False)
        self.adapted_text = TextBackbone(tower, checkpoints_blocks=config.model.grad_checkpointing)
        if self.needs.locked_images:
            self.backbone.requires_grad_(False)
        if self.needs.locked_text:
            tower.requires_grad_(False)

    @property
    def head(self) -> Head | None:
        """None unless the method takes classes."""
        return cast(Head, self.method.head) if self.needs.classes else None

    @property
    def evaluated_name(self) -> str:
        return (
            "teacher" if self.method.evaluates_teacher and self.teacher is not None else "backbone"
        )

    @property
    def evaluated(self) -> nn.Module:
        """With a text tower, it maps images into the space of both."""
        backbone = self.get_submodule(self.evaluated_name)
        if self.text is None:
            return backbone
        return projected(backbone, self.method.get_submodule("image_projection"))

    def text_encoder(self, hardware: Hardware) -> TextEncoder | None:
        """It follows the weights as they train. None if there is no text tower."""
        if self.text is None or self.text_spec is None:
            return None
        module = projected(self.text, self.method.get_submodule("text_projection"))
        return TextEncoder(module, self.text_spec, hardware)

    @property
    def depends_on_chunks(self) -> bool:
        """Whether an image's chunk-mates change more than rounding."""
        student = self.adapted.student
        if self.needs.locked_images:
            return False
        return (student.has_batch_norm and not self._fixes_statistics) or student.takes_generator

    def set_mode(self, *, frozen: bool) -> None:
        for backbone in filter(None, self.adapted):
            backbone.set_mode(frozen or self.needs.locked_images, self._fixes_statistics)
        trains_text = not (frozen or self.needs.locked_text)
        if self.text is not None and self.text.training != trains_text:
            self.text.train(trains_text)


def _backbone(config: Config, blueprint: Blueprint) -> nn.Module:
    if blueprint.module is None:
        sizes = {*config.views.sizes, config.views.start_size or config.views.size}
        backbone = build_backbone(blueprint.spec, several_sizes=len(sizes) > 1)
    else:
        backbone = copy.deepcopy(blueprint.module).to("cpu", torch.float32)
    if blueprint.weights:
        origin, channels = str(config.model.init), blueprint.spec.pixels.channels
        blueprint.weights.load_into(backbone, origin, config.model.init_prefix, channels)
    if not blueprint.spec.pixels.photos:
        keep_input_precision(backbone, blueprint.spec.pixels.channels)
    if config.views.token_drop and not is_plain_vit(backbone):
        raise UserError(
            f"views.token_drop needs a plain timm ViT, which {blueprint.spec.name} is not. "
            "Set it to 0."
        )
    if config.model.freeze_patch_embedding:
        if not isinstance(embedding := getattr(backbone, "patch_embed", None), nn.Module):
            name = blueprint.spec.name
            raise UserError(f"model.freeze_patch_embedding: {name} has no patch_embed.")
        embedding.requires_grad_(False)
    return backbone


def _handling(
    backbone: nn.Module, config: Config, blueprint: Blueprint, size: int, held: list[str]
) -> Handling:
    channels, inspects = blueprint.spec.pixels.channels, blueprint.behaviour.inspects_backbone
    if config.model.grad_checkpointing and not find_blocks(backbone):
        raise UserError(
            f"model.grad_checkpointing: {blueprint.spec.name} has no list or chain of blocks to "
            "run again. Save memory with train.chunk_size instead."
        )
    was_checkpointed = inspects and take_over_checkpointing(backbone)
    return Handling(
        observe(backbone, channels, size),
        blueprint.behaviour,
        token_drop=config.views.token_drop,
        checkpoints_blocks=was_checkpointed or config.model.grad_checkpointing,
        held_in_eval_mode=tuple(held),
        patches_overlap=(
            inspects and is_plain_vit(backbone) and patches_overlap(backbone, channels, size)
        ),
    )


def _method(config: Config, feature_dim: int, behaviour: Behaviour) -> Method:
    name = config.method.name
    try:
        method = build_method(config.method, feature_dim)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"The heads of {name} do not fit in memory. Lower method.hidden_dim or method.out_dim."
        ) from None
    if config.views.main_crops != (wanted := 1 if method.takes_one_view else 2):
        views = counted(wanted, "main view")
        raise UserError(f"{name} takes {views}. Set views.main_crops={wanted}.")
    if config.views.small_crops and not method.takes_small_crops:
        raise UserError(f"{name} takes two views. Set views.small_crops=0.")
    if config.optim.freeze_backbone_epochs and not any(
        weight.requires_grad for weight in method.parameters()
    ):
        raise UserError(
            f"{name} has no head, so nothing would train while the backbone is frozen. "
            "Set optim.freeze_backbone_epochs=0."
        )
    if method.followers and method.teacher_momentum is None and behaviour.checks_followers:
        raise UserError(
            f"{name} calls follower_of, but has no teacher_momentum, so the copy would never move. "
            "Call super().__init__(teacher_momentum=0.99)."
        )
    return method
