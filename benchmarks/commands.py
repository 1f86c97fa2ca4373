"""Seconds for each command, from a fresh process, and for each library call, once torch is in."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import dist_ssl
from benchmarks.inputs import Inputs
from benchmarks.measure import seconds
from dist_ssl.distributed.processes.workers import usable_cores
from tests.rigs.jobs import on_ranks, shell

_IMAGES = {"small": 600, "large": 30_000}
_RUNS_TO_COMPARE = {"small": 2, "large": 100}
_TRAINING = ["train.epochs=1", "eval.every_epochs=0", "wandb.mode=disabled"]


def _command(*words: object) -> float:
    return seconds(partial(shell, sys.executable, "-m", "dist_ssl", *words, env=_environment()))


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}


def _commands(images: Path, out: Path, runs: int) -> dict[str, float]:
    shards, run = out / "shards", out / "run"
    train = ["cifar10/fast", f"data.train={shards}", f"run_dir={run}", *_TRAINING]
    commands = {
        "pack": ["pack", images, shards],
        "index": ["index", shards],
        "doctor": ["doctor", *train],
        "train": ["train", *train],
        "status": ["status", run],
        "eval": ["eval", run, f"eval.train={shards}"],
        "embed": ["embed", run, shards, out / "vectors"],
        "export": ["export", run, out / "a.safetensors"],
        "export .onnx": ["export", run, out / "a.onnx"],
    }
    taken = {name: _command(*words) for name, words in commands.items()}
    for number in range(runs):
        shutil.copytree(run, out / f"runs/{number}", ignore=shutil.ignore_patterns("checkpoints"))
    return taken | {"compare": _command("compare", out / "runs", "--html", out / "runs.html")}


def _calls(_: object, shards: Path, out: Path) -> dict[str, float]:
    torch.set_num_threads(usable_cores())
    run = out / "run"
    settings = [f"data.train={shards}", f"run_dir={run}", *_TRAINING]
    calls: dict[str, Callable[[], object]] = {
        "train()": lambda: dist_ssl.train("cifar10/fast", settings),
        "evaluate()": lambda: dist_ssl.evaluate(run, {"eval.train": shards}),
        "embed()": lambda: dist_ssl.embed(run, shards, out / "vectors"),
        "export()": lambda: dist_ssl.export(run, out / "a.safetensors"),
        "load_backbone()": lambda: dist_ssl.load_backbone(run),
    }
    return {name: seconds(call) for name, call in calls.items()}


def run(inputs: Inputs) -> None:
    columns = []
    for size, count in _IMAGES.items():
        images, out = inputs.linked(inputs.small_files, count, classes=10), inputs.new_folder()
        taken = _commands(images, out, _RUNS_TO_COMPARE[size])
        columns.append(taken | on_ranks(1, _calls, out / "shards", inputs.new_folder())[0])
    print(f"{'':<16}", *(f"{count:>8,}" for count in _IMAGES.values()))
    for name in columns[0]:
        print(f"{name:<16}", *(f"{column[name]:>8.2f}" for column in columns))
