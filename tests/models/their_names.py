"""timm's weights, under the names that transformers gives them."""

import re


def dinov2_of_transformers(ours):
    theirs = {
        "embeddings.cls_token": ours["cls_token"],
        "embeddings.mask_token": ours["cls_token"][0] * 0,
        "embeddings.position_embeddings": ours["pos_embed"],
    }
    for kind in ("weight", "bias"):
        theirs[f"embeddings.patch_embeddings.projection.{kind}"] = ours[f"patch_embed.proj.{kind}"]
        theirs[f"layernorm.{kind}"] = ours[f"norm.{kind}"]
        for n in {key.split(".")[1] for key in ours if key.startswith("blocks.")}:
            layer, block = f"encoder.layer.{n}", f"blocks.{n}"
            thirds = ours[f"{block}.attn.qkv.{kind}"].chunk(3)
            for part, third in zip(("query", "key", "value"), thirds, strict=True):
                theirs[f"{layer}.attention.attention.{part}.{kind}"] = third.clone()
            theirs[f"{layer}.attention.output.dense.{kind}"] = ours[f"{block}.attn.proj.{kind}"]
            for k in (1, 2):
                theirs[f"{layer}.layer_scale{k}.lambda1"] = ours[f"{block}.ls{k}.gamma"]
                for part in (f"norm{k}.{kind}", f"mlp.fc{k}.{kind}"):
                    theirs[f"{layer}.{part}"] = ours[f"{block}.{part}"]
    return theirs


def resnet_of_transformers(ours):
    def name(key):
        *place, layer, kind = re.sub(r"downsample\.", "downsample", key).split(".")
        role = "convolution" if layer.startswith("conv") or layer.endswith("0") else "normalization"
        if layer == "fc":
            return f"classifier.1.{kind}"
        if not place:
            return f"resnet.embedder.embedder.{role}.{kind}"
        part = "shortcut" if layer.startswith("down") else f"layer.{int(layer[-1]) - 1}"
        stage = int(place[0][-1]) - 1
        return f"resnet.encoder.stages.{stage}.layers.{place[1]}.{part}.{role}.{kind}"

    return {name(key): tensor for key, tensor in ours.items()}
