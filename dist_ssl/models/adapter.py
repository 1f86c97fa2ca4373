"""One interface over torchvision's, timm's and users' backbones, as a method calls them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from dist_ssl import compiling
from dist_ssl.config.releases import Behaviour
from dist_ssl.distributed.batch_norm import PassContext, spread_batch_norm
from dist_ssl.distributed.normalising import Rows
from dist_ssl.errors import UserError
from dist_ssl.models.blocks import parameters_by_block
from dist_ssl.models.draws import Keys, keyed_call, keyed_uniform
from dist_ssl.models.repeated_blocks import are_mostly_equal, find_blocks, one_at_a_time
from dist_ssl.models.stochastic_depth import draw_depth_per_sample
from dist_ssl.models.tiny_maps import shorten_tiny_convolutions
from dist_ssl.models.tokens import FeatureFunction, Features, Mask, pooled_only, token_reader
from dist_ssl.models.traits import Traits

_TEACHERS_KEYS, _METHODS_KEYS, _PATCHES_KEYS = 0x5BD1E995, 0x1B873593, 0x2C1B3C6D


@dataclass(frozen=True)
class Crops:
    """This rank's part of a chunk, for the V views of one size: N rows of each in turn.

    Some rows may be padding. Treat them like the others; the step drops them.
    """

    images: Tensor  # (V * N, C, S, S), normalised
    samples: Tensor  # (V * N,): each image's number in the data set
    labels: Tensor  # (V * N,): -1 where there is none, or the method does not take labels
    classes: Tensor  # (V * N,): as `labels`, but equal where class names are, in all sources
    keys: Tensor  # (V * N,): 32 bits that follow from the seed, the epoch, the sample and the view
    depth_draws: Tensor  # (V * N, layers)
    rows: Rows
    # For each view, a seed for the generator: a second pass must draw what the first did.
    seeds: tuple[int, ...]

    def split(self, values: Tensor) -> list[Tensor]:
        """`(V * N, ...)` to `(N, ...)` for each view."""
        return list(values.chunk(self.rows.views))

    def uniform(self, count: int, draw: int = 0) -> Tensor:
        """`(V * N, count)` values between 0 and 1, the same on any layout. Number each `draw`."""
        return keyed_uniform(self.keys ^ _METHODS_KEYS, draw, count)

    def views(self, start: int, stop: int, length: int | None = None) -> "Crops":
        """Some of the views. `length` cuts a single view to its first rows."""
        each, present = len(self.images) // self.rows.views, self.rows.present
        part = slice(start * each, stop * each if length is None else start * each + length)
        rows = Rows(
            stop - start,
            None if present is None else present[start:stop, :length],
            self.rows.counts[start:stop],
        )
        names = ("images", "samples", "labels", "classes", "keys", "depth_draws")
        tensors = {name: getattr(self, name)[part] for name in names}
        return Crops(**tensors, rows=rows, seeds=self.seeds[start:stop])


@dataclass(frozen=True)
class Handling:
    """How a run takes its backbones through a pass."""

    traits: Traits
    behaviour: Behaviour
    # The share of its patches that a plain ViT student is not given.
    token_drop: float = 0.0
    # Whether blocks run again in the backward pass, and keep no activations until then.
    checkpoints_blocks: bool = False
    # The names of the layers that never train.
    held_in_eval_mode: tuple[str, ...] = ()
    # Whether a hidden patch's pixels would still reach the backbone.
    patches_overlap: bool = False


class Backbone:
    """Takes `module` over: its batch norm comes to span the ranks, and its draws to follow the
    sample. Its weights keep their names.
    """

    def __init__(
        self,
        module: nn.Module,
        handling: Handling,
        seed: Callable[[int], None],
        *,
        is_teacher: bool = False,
    ) -> None:
        self.module, self.is_teacher, self.is_frozen = module, is_teacher, is_teacher
        self.handling, self._seed, self._current = handling, seed, PassContext()
        self._blocks = find_blocks(module)
        self.compiles_blocks = are_mostly_equal(self._blocks)
        traits, behaviour = handling.traits, handling.behaviour
        # One column of draws cannot serve two branches. There, the stock layer's draws are keyed.
        keeps_stock_depth = traits.repeats_depth and behaviour.keys_dropout and not is_teacher
        self.depth_draws = (
            0 if keeps_stock_depth else draw_depth_per_sample(module, self._blocks, self._current)
        )
        draws = traits.draws or keeps_stock_depth
        # Layers that a backbone runs again in the backward pass do so out of our reach.
        is_out_of_reach = traits.recomputes or (
            traits.has_unkeyed_draws and behaviour.keys_all_draws
        )
        self._is_keyed = draws and behaviour.keys_dropout and not is_out_of_reach
        self.takes_generator = draws and not self._is_keyed
        spread_batch_norm(module, self._current)
        shorten_tiny_convolutions(module)
        self._held = [module.get_submodule(name) for name in handling.held_in_eval_mode]
        norms = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
        self._batch_norms = [norm for norm in norms if norm not in self._held]

    @property
    def has_batch_norm(self) -> bool:
        return bool(self._batch_norms)

    def blocks(self) -> list[list[nn.Parameter]]:
        """The parameters of each block, from the first to the last."""
        return parameters_by_block(self.module)

    def set_mode(self, frozen: bool, fixed_statistics: bool) -> None:
        """Called at every step, since evaluation switches modes too."""
        self.is_frozen = frozen or self.is_teacher
        if self.module.training == frozen:
            self.module.train(not frozen)
        for layer in self._held + (self._batch_norms if fixed_statistics else []):
            layer.training = False

    def __call__(
        self,
        crops: Crops,
        *,
        keep: Tensor | None = None,
        mask: Mask | None = None,
        tokens: bool = False,
    ) -> Features:
        """All the views in one pass. A collective, and so is its backward pass.

        `keep` is `(V * N, K)`: the only patches that a ViT is given. With it or `mask`, or on
        request, the result has tokens.
        """
        if self.handling.patches_overlap and (keep is not None or mask is not None):
            raise UserError(
                "This method hides patches, but those of model.backbone overlap, so it would see "
                "the hidden pixels. Choose a ViT that embeds each patch by itself."
            )
        if self.handling.token_drop and not self.is_teacher:
            if tokens or keep is not None or mask is not None:
                raise UserError(
                    "This method works on the student's patches itself. Set views.token_drop=0."
                )
            keep = self._kept_patches(crops)
        hides = keep is not None or mask is not None
        read = token_reader(self.module, hides_patches=hides) if tokens or hides else pooled_only
        # The heads' draws have keys of their own.
        with torch.no_grad() if self.is_frozen else nullcontext(), compiling.pausing_mode():
            if not self.takes_generator or read is not pooled_only:
                return self._pass(read, crops, keep, mask)
            # The generator's numbers follow the shape of a pass, so each view has its own.
            each, parts = len(crops.images) // crops.rows.views, []
            for view, count in enumerate(crops.rows.counts):
                pooled = self._pass(read, crops.views(view, view + 1, max(1, count))).pooled
                parts.append(F.pad(pooled, (0, 0, 0, each - len(pooled))))
            return Features(torch.cat(parts))

    def _kept_patches(self, crops: Crops) -> Tensor:
        embedding: Any = self.module.patch_embed
        patches = math.prod(embedding.dynamic_feat_size(crops.images.shape[2:]))
        kept = max(1, round(patches * (1 - self.handling.token_drop)))
        return _random_places(crops.keys ^ _PATCHES_KEYS, patches, kept)

    def _pass(
        self,
        read: FeatureFunction,
        crops: Crops,
        keep: Tensor | None = None,
        mask: Mask | None = None,
    ) -> Features:
        depth_draws = crops.depth_draws if self.depth_draws and not self.is_teacher else None
        enter = partial(self._enter, crops.rows, depth_draws)
        enter()
        self._seed(crops.seeds[0])
        keys = None
        if self._is_keyed:
            rows = crops.keys ^ _TEACHERS_KEYS if self.is_teacher else crops.keys
            keys = Keys(rows, keys_attention_and_noise=self.handling.behaviour.keys_all_draws)
        call = read, keys, self.module, crops.images, keep, mask
        checkpoints = self.handling.checkpoints_blocks and torch.is_grad_enabled()
        if checkpoints or (self.compiles_blocks and compiling.is_at_work()):
            through = partial(self._checkpointed, enter) if checkpoints else None
            with one_at_a_time(self._blocks, through):
                features, _ = keyed_call(*call)
        else:
            features, _ = compiling.best_form(keyed_call)(*call)
        for output in features:
            if output is not None and output.requires_grad:
                output.register_hook(enter)  # For layers that run again in the backward pass.
        return features

    def _checkpointed(self, enter: Callable[[], None], work: Callable[..., Any], *args: Any) -> Any:
        def in_this_pass(*args: Any) -> Any:
            enter()
            return work(*args)

        draws = self.takes_generator or self.handling.traits.has_unkeyed_draws
        return checkpoint(in_this_pass, *args, use_reentrant=False, preserve_rng_state=draws)

    def _enter(self, rows: Rows, depth_draws: Tensor | None, _: Tensor | None = None) -> None:
        self._current.rows, self._current.depth_draws = rows, depth_draws


@compiling.fused
def _random_places(keys: Tensor, places: int, count: int) -> Tensor:
    """`(N,)` keys to `(N, count)`. The sort is stable, since draws can tie."""
    return keyed_uniform(keys, 0, places).argsort(dim=1, stable=True)[:, :count]
