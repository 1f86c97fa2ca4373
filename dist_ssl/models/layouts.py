"""Other people's weights, under the names that timm and torchvision use."""

import re

import torch
from torch import Tensor

# What a file may hold beside the backbone: classifiers, and the heads of SwAV, DINOv2 and MAE.
SPARE_PARTS = (
    *("fc.", "head.", "classifier.", "heads.", "head_dist."),
    *("projection_head.", "prototypes.", "mask_token", "decoder_"),
)
# Each is applied in turn, at the start of a name or after a dot, so that prefixes stay.
_RENAMED = {
    # transformers' DINOv2, to Meta's.
    r"embeddings\.(cls_token|mask_token|register_tokens)$": r"\1",
    r"embeddings\.position_embeddings$": "pos_embed",
    r"embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense\.": "attn.proj.",
    r"layer_scale(\d)\.lambda1$": r"ls\1.gamma",
    r"layernorm\.": "norm.",
    # Meta's DINOv2, whose training code groups the blocks in chunks.
    r"blocks\.\d+\.(\d+)\.": r"blocks.\1.",
    r"mlp\.(?:w12|weights_in)\.": "mlp.fc1.",
    r"mlp\.(?:w3|weights_out)\.": "mlp.fc2.",
    # transformers' ResNet.
    r"embedder\.embedder\.convolution\.": "conv1.",
    r"embedder\.embedder\.normalization\.": "bn1.",
    **{rf"encoder\.stages\.{n}\.layers\.": f"layer{n + 1}." for n in range(4)},
    **{rf"layer\.{n}\.convolution\.": f"conv{n + 1}." for n in range(3)},
    **{rf"layer\.{n}\.normalization\.": f"bn{n + 1}." for n in range(3)},
    r"shortcut\.convolution\.": "downsample.0.",
    r"shortcut\.normalization\.": "downsample.1.",
}


def in_timm_layout(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {_renamed(key): tensor for key, tensor in tensors.items()}
    for key in list(renamed):
        if ".attn.query." in key:
            _join_attention(renamed, key)
        elif key.endswith("register_tokens"):
            _fold_class_position(renamed, key.removesuffix("register_tokens"))
    return renamed


def wants_antialias(tensors: dict[str, Tensor]) -> bool:
    """timm resamples positions with it. transformers' DINOv2 does so only if it has registers."""
    names = {key.rpartition(".")[2] for key in tensors}
    return "position_embeddings" not in names or "register_tokens" in names


def _renamed(key: str) -> str:
    for theirs, ours in _RENAMED.items():
        key = re.sub(rf"(?<![^.]){theirs}", ours, key)
    return key


def _join_attention(tensors: dict[str, Tensor], query: str) -> None:
    *parts, joined = (
        query.replace(".query.", f".{kind}.") for kind in ("query", "key", "value", "qkv")
    )
    if all(part in tensors for part in parts):
        tensors[joined] = torch.cat([tensors.pop(part) for part in parts])


def _fold_class_position(tensors: dict[str, Tensor], prefix: str) -> None:
    """timm's models with registers give positions to the patches alone."""
    token, positions = f"{prefix}cls_token", f"{prefix}pos_embed"
    if token in tensors and positions in tensors:
        tensors[f"{prefix}reg_token"] = tensors.pop(f"{prefix}register_tokens")
        tensors[token] = tensors[token] + tensors[positions][:, :1]
        tensors[positions] = tensors[positions][:, 1:]
