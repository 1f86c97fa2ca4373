"""Your own backbone, data set and augmentation, from Python. The same script runs on all GPUs:

python examples/own_parts.py
torchrun --nproc-per-node gpu examples/own_parts.py
"""

import numpy as np
from torch import nn

import dist_ssl


class Stripes:
    """Stands for your data: each item is an `(H, W, C)` array, here of stripes at some angle."""

    def __len__(self):
        return 512

    def __getitem__(self, number):
        angle, spacing = np.random.default_rng(number).uniform([0, 2], [np.pi, 6])
        down, across = np.mgrid[:32, :32]
        wave = np.sin((down * np.sin(angle) + across * np.cos(angle)) / spacing * np.pi)
        return np.uint8(127 + 100 * wave)[..., None].repeat(3, axis=2)


def add_noise(view):
    # The usual generators are seeded for each view, so this is the same run on any layout.
    return np.uint8(np.clip(view + np.random.normal(0, 8, view.shape), 0, 255))


backbone = nn.Sequential(
    nn.Conv2d(3, 32, 5, stride=2), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(),
)  # fmt: skip
settings = {"run_dir": "runs/stripes", "train.batch_size": 64, "views.transform": add_noise}
run = dist_ssl.train("cifar10/quick", settings, backbone=backbone, dataset=Stripes())

losses = [row["loss"] for row in run.metrics if "loss" in row]
print(f"{run.state} at step {run.step}: the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
model, preprocess = dist_ssl.load_backbone(run.path, backbone=backbone)
print("features:", tuple(model(preprocess(Stripes()[0])[None]).shape))
