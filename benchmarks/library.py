"""`dist_ssl.train` on images in memory, against the command on shards of the same images."""

from statistics import harmonic_mean

import numpy as np
import torch
from PIL import Image

import dist_ssl
from benchmarks.inputs import Inputs
from benchmarks.measure import interleave, ratio
from dist_ssl.distributed.processes.workers import usable_cores
from tests.rigs.jobs import Job, column, run_cli

_STEPS, _BATCH = 80, 256


def _command(settings: dict) -> None:
    torch.set_num_threads(max(1, usable_cores() // settings.pop("ranks")))
    run_cli("train", "cifar10/quick", *(f"{key}={value}" for key, value in settings.items()))


def _function(settings: dict) -> None:
    torch.set_num_threads(max(1, usable_cores() // settings.pop("ranks")))
    images = np.load(settings.pop("data.train"))
    dist_ssl.train("cifar10/quick", settings, dataset=images)


def run(inputs: Inputs) -> None:
    images = inputs.packed(inputs.small_files, _STEPS * _BATCH)
    array = inputs.new_folder() / "images.npy"
    np.save(array, [np.asarray(Image.open(path)) for path in images.folder.rglob("*.jpg")])

    def rate(target, data, ranks: int) -> float:
        settings = {"run_dir": inputs.new_folder(), "data.train": data, "train.steps": _STEPS}
        settings |= {"wandb.mode": "disabled", "eval.every_epochs": 0, "ranks": ranks}
        Job(settings, ranks=ranks, target=target).succeeds()
        return harmonic_mean(column(settings["run_dir"], "images_per_s")[2:])

    for ranks in (1, 2):
        field = {
            "function": lambda ranks=ranks: rate(_function, array, ranks),
            "command": lambda ranks=ranks: rate(_command, images.shards, ranks),
        }
        rates = interleave(field, inputs.repeats, f"images/s on {ranks} rank(s)")
        ratio(rates, "function", "command", 0.95)
