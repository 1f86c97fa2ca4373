"""Who races on what. A recipe is a preset and overrides."""

from typing import NamedTuple


class Race(NamedTuple):
    data: str
    recipes: dict[str, str]


_PLAIN = "cifar10/quick train.epochs=10 optim.lr=6e-3"
_RESNET = "views.size=28 model.backbone=benchmarks.accuracy.resnet:ResNet8"
_VIT = "views.size=28 model.backbone=timm/test_vit model.args.patch_size=4 model.args.depth=2"
_DROPPING = f"{_VIT} views.token_drop=0.5"

RACES = {
    "convnet": Race("cifar10", {"plain": _PLAIN, "fast": "cifar10/fast", "lightly": _PLAIN}),
    # The fast recipe keeps its 40% of the plain one's epochs.
    "resnet": Race(
        "fashion-mnist",
        {
            "plain": f"cifar10/quick {_RESNET} train.epochs=15 optim.lr=6e-3",
            "fast": f"cifar10/fast {_RESNET} train.epochs=6 optim.lr=1e-2",
        },
    ),
    "vit": Race(
        "fashion-mnist",
        {
            "plain": f"cifar10/quick {_VIT} train.epochs=10 optim.lr=2e-3",
            "fast": f"cifar10/fast {_VIT} train.epochs=4 optim.lr=1e-2",
            "fast-dropping": f"cifar10/fast {_DROPPING} train.epochs=6 optim.lr=1e-2",
        },
    ),
}
