"""Texts to features, for scores, searches and a locked tower's pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.models.modes import evaluating
from dist_ssl.models.text import SIGLIP, TextSpec

# Rounding follows a batch's shape, so no setting has a say in it.
_BATCH = 64


@dataclass(frozen=True)
class TextEncoder:
    """`module` maps tokens to features, and is on the device of `hardware`."""

    module: nn.Module
    spec: TextSpec
    hardware: Hardware

    def encode(self, texts: Sequence[str]) -> Tensor:
        """`(N, C)` on the host, not normalised. Long texts are cut."""
        # An empty list still has a width.
        tokens = torch.from_numpy(self.spec.tokenizer(list(texts) or [""]).ids)
        places = torch.arange(1, tokens.shape[1] + 1)
        lengths = (places * (tokens != self.spec.tokenizer.pad_id)).amax(1)
        order = lengths.argsort(stable=True)
        with evaluating(self.module), self.hardware.autocast():
            parts = [self._features(tokens[rows], lengths[rows]) for rows in order.split(_BATCH)]
        return torch.cat(parts).cpu()[order.argsort()][: len(texts)]

    def _features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        # Only SigLIP looks at the padding. CLIP's first token of it ends the text.
        if self.spec.kind != SIGLIP:
            tokens = tokens[:, : int(lengths.max()) + 1].contiguous()
        return self.module(self.hardware.upload(tokens)).to(self.hardware.dtype, copy=True)
