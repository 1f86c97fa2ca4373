"""Who races on what. A recipe is a preset and overrides."""

from typing import NamedTuple


class Race(NamedTuple):
    data: str  # one of the subsets
    recipes: dict[str, str]


_PLAIN = "cifar10/quick train.epochs=10 optim.lr=6e-3"
_CIFAR = {"plain": _PLAIN, "fast": "cifar10/fast", "lightly": _PLAIN}
_RESNET = "views.size=28 model.backbone=benchmarks.accuracy.resnet:ResNet8"
_VIT = "views.size=28 model.backbone=timm/test_vit model.args.patch_size=4 model.args.depth=2"
_ON_A_GPU = "model.backbone=resnet18_cifar train.replay=true"
_DROPPING = f"{_VIT} views.token_drop=0.5"
_AT_LENGTH = "train.epochs=100 train.batch_size=512 optim.lr=6e-3 method.temperature=0.5"
_AT_LENGTH += " views.min_scale=0.15 views.start_size=20"

RACES = {
    "convnet": Race("cifar", _CIFAR),
    # Each rate is the best of two or three on fashion-validation.
    "resnet": Race(
        "fashion",
        {
            "plain": f"cifar10/quick {_RESNET} train.epochs=40 optim.lr=6e-3",
            "fast": f"cifar10/fast {_RESNET} train.epochs=16 optim.lr=4e-2",
        },
    ),
    "vit": Race(
        "fashion",
        {
            "plain": f"cifar10/quick {_VIT} train.epochs=20 optim.lr=8e-3",
            "fast": f"cifar10/fast {_VIT} train.epochs=8 optim.lr=2e-2",
            "fast-dropping": f"cifar10/fast {_DROPPING} train.epochs=10 optim.lr=2e-2",
        },
    ),
    "resnet18": Race("cifar", {name: f"{recipe} {_ON_A_GPU}" for name, recipe in _CIFAR.items()}),
    # To the score of the published recipe at its full length.
    "full": Race(
        "cifar",
        {
            "plain": "cifar10/simclr train.replay=true",
            "fast": f"cifar10/fast {_ON_A_GPU} {_AT_LENGTH}",
        },
    ),
}
ON_A_CPU = ["convnet", "resnet", "vit"]
