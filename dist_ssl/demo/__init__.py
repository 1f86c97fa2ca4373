"""The demo: the real commands on a bundled sample of Fashion-MNIST (Zalando Research, MIT)."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from dist_ssl.console import say
from dist_ssl.data.catalogue import manifest
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.distributed.processes.signals import STOP_SIGNALS
from dist_ssl.errors import Failure
from dist_ssl.runs import folder as run_folder
from dist_ssl.runs.metrics import read_rows

_CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
)


def run_demo(folder: Path) -> str:
    """Return the lines that sum it up. A second call resumes, or just reports."""
    shards = {split: folder / "shards" / split for split in ("train", "test")}
    for split, out in shards.items():
        if not (out / manifest.NAME).exists():
            say(f"Packing the bundled {split} images into {out}")
            _pack_sample(split, out)
    run_dir = folder / "run"
    settings = {
        "run_dir": run_dir,
        "data.train": shards["train"],
        "eval.train": shards["train"],
        "eval.test": shards["test"],
    }
    _train_on_two_ranks([f"{key}={path.absolute()}" for key, path in settings.items()])
    scores = [row["knn_top1"] for row in read_rows(run_dir) if "knn_top1" in row]
    return (
        f"kNN accuracy before training: {scores[0]:.1f}%\n"
        f"kNN accuracy after training:  {scores[-1]:.1f}%\n"
        f"Curves and pictures: {run_dir / run_folder.REPORT}"
    )


def write_sample(split: str, folder: Path) -> None:
    """The `train` or `test` images, as PNG files in class folders."""
    sample = np.load(Path(__file__).with_name("fashion-mnist.npz"))
    pairs = zip(sample[f"{split}_images"], sample[f"{split}_labels"], strict=True)
    for number, (pixels, label) in enumerate(pairs):
        path = folder / _CLASSES[label] / f"{number:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def _pack_sample(split: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as images:
        write_sample(split, Path(images))
        pack(Path(images), out, shard_size=1000, max_side=None)


def _train_on_two_ranks(settings: list[str]) -> None:
    # Loopback by number: a laptop's own name often does not resolve.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    # Two ranks cannot share one GPU, and the demo must run the same everywhere.
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    say("Training on two CPU ranks: torchrun --nproc-per-node 2 -m dist_ssl train demo ...")
    job = subprocess.Popen(
        [*torchrun, "-m", "dist_ssl", "train", "demo", *settings], env=environment
    )
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: job.terminate())
    if job.wait():
        raise Failure("The demo did not finish; the cause is above. The same command resumes it.")
