"""One kNN for all contenders: that of `dist-ssl eval`, on pixels that are decoded once."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from dist_ssl.config.schema import Config
from dist_ssl.data.views.colour import Normalise
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.models.backbones import BackboneSpec, build_backbone

# (N, S, S, 3) uint8, and (N,) labels.
Images = tuple[Tensor, Tensor]


def decoded(folder: Path, cache: Path) -> Images:
    """Of class folders whose images have the views' size already."""
    if not cache.exists():
        files = sorted(folder.glob("*/*"))
        labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
        np.savez(cache, [np.asarray(Image.open(file).convert("RGB")) for file in files], labels)
    pixels, labels = map(torch.from_numpy, np.load(cache).values())
    return pixels, labels


def knn_of(weights: Path, config: Config, bank: Images, test: Images) -> float:
    """`weights` is a checkpoint's model."""
    spec = BackboneSpec(config.model.backbone, config.views.size, config.model.args)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backbone = build_backbone(spec).eval().to(device)
    saved = safetensors.torch.load_file(weights)
    own = {name: tensor for name, tensor in saved.items() if name.startswith("backbone.")}
    nn.ModuleDict({"backbone": backbone}).load_state_dict(own)
    normalise = Normalise(spec.mean, spec.std, device, torch.float32)

    @torch.no_grad()
    def labelled(pixels: Tensor, labels: Tensor) -> Labelled:
        features = torch.cat([backbone(normalise(batch)) for batch in pixels.to(device).split(128)])
        return Labelled(features.cpu(), labels, len(labels))

    classes = int(bank[1].max()) + 1
    return knn_accuracy(labelled(*bank), labelled(*test), classes, config.eval.k, World(device))
