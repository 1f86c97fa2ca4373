"""Seconds for each command, from a fresh process, and for each library call, once torch is in."""

import math
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image

import dist_ssl
from benchmarks.inputs import Inputs
from benchmarks.measure import seconds
from dist_ssl.distributed.processes.workers import usable_cores
from tests.rigs.jobs import on_ranks, shell

_IMAGES = {"small": 600, "large": 30_000}
_RUNS_TO_COMPARE = {"small": 2, "large": 100}
_SIDE = 32
_TRAINING = ["train.epochs=1", "eval.every_epochs=0", "wandb.mode=disabled"]
_FINETUNING = [*_TRAINING, "train.batch_size=128"]


def _command(*words: object) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return seconds(partial(shell, sys.executable, "-m", "dist_ssl", *words, env=environment))


def _with_masks(files: list[Path], count: int, folder: Path) -> Path:
    """Every image has the same mask, of four stripes."""
    stripes = folder / "stripes.png"
    Image.fromarray(np.uint8(np.indices((_SIDE, _SIDE))[0] * 4 // _SIDE)).save(stripes)
    for kind, ending, sources in (("images", "jpg", files), ("masks", "png", [stripes])):
        (folder / "data" / kind).mkdir(parents=True)
        for number, source in zip(range(count), cycle(sources)):
            (folder / f"data/{kind}/{number}.{ending}").symlink_to(source.absolute())
    return folder / "data"


def _scene(files: list[Path], count: int, path: Path) -> Path:
    """At least `count` images side by side."""
    across = math.ceil(math.sqrt(count))
    tiles = (np.asarray(Image.open(file).convert("RGB")) for file in cycle(files))
    rows = [np.hstack(list(islice(tiles, across))) for _ in range(across)]
    tifffile.imwrite(path, np.vstack(rows), tile=(256, 256), compression="zlib")
    return path


def _commands(inputs: Inputs, count: int, out: Path, runs: int) -> dict[str, float]:
    files = inputs.small_files
    images, masked = inputs.linked(files, count, classes=10), _with_masks(files, count, out)
    scene, tiles = _scene(files, count, out / "scene.tif"), f"data.tile={_SIDE}"
    shards, run, vectors = out / "shards", out / "run", out / "vectors"
    classifier, segmenter = out / "classifier", out / "segmenter"
    train = ["cifar10/fast", f"data.train={shards}", f"run_dir={run}", *_TRAINING]
    finetune = ["train", "finetune", f"model.backbone={run}", *_FINETUNING]
    commands = {
        "pack": ["pack", images, shards],
        "index": ["index", shards],
        "doctor": ["doctor", *train],
        "train": ["train", *train],
        "train a classifier": [*finetune, f"data.train={shards}", f"run_dir={classifier}"],
        "train a segmenter": [*finetune, f"data.train={masked}", f"run_dir={segmenter}"],
        "status": ["status", run],
        "eval": ["eval", run, f"eval.train={shards}"],
        "eval on masks": ["eval", run, f"eval.train={masked}"],
        "embed": ["embed", run, shards, vectors],
        "embed a scene": ["embed", run, scene, out / "scene-vectors", tiles],
        "predict classes": ["predict", classifier, shards, out / "classes"],
        "predict masks": ["predict", segmenter, masked / "images", out / "masks"],
        "predict a scene": ["predict", segmenter, scene, out / "scene-mask", tiles],
        "search": ["search", run, vectors, "--image", files[0]],
        "search duplicates": ["search", run, vectors, "--duplicates"],
        "export": ["export", run, out / "a.safetensors"],
        "export .onnx": ["export", run, out / "a.onnx"],
    }
    taken = {name: _command(*words) for name, words in commands.items()}
    for number in range(runs):
        shutil.copytree(run, out / f"runs/{number}", ignore=shutil.ignore_patterns("checkpoints"))
    return taken | {"compare": _command("compare", out / "runs", "--html", out / "runs.html")}


def _calls(_: object, shards: Path, image: Path, out: Path) -> dict[str, float]:
    torch.set_num_threads(usable_cores())
    run, classifier, vectors = out / "run", out / "classifier", out / "vectors"
    train = [f"data.train={shards}", f"run_dir={run}", *_TRAINING]
    finetune = [f"data.train={shards}", f"run_dir={classifier}", f"model.backbone={run}"]
    calls: dict[str, Callable[[], object]] = {
        "train()": lambda: dist_ssl.train("cifar10/fast", train),
        "train() a classifier": lambda: dist_ssl.train("finetune", finetune + _FINETUNING),
        "evaluate()": lambda: dist_ssl.evaluate(run, {"eval.train": shards}),
        "embed()": lambda: dist_ssl.embed(run, shards, vectors),
        "predict()": lambda: dist_ssl.predict(classifier, shards, out / "classes"),
        "search()": lambda: dist_ssl.search(run, vectors, image=image),
        "near_duplicates()": lambda: list(dist_ssl.near_duplicates(run, vectors)),
        "export()": lambda: dist_ssl.export(run, out / "a.safetensors"),
        "load_backbone()": lambda: dist_ssl.load_backbone(run),
    }
    return {name: seconds(call) for name, call in calls.items()}


def run(inputs: Inputs) -> None:
    columns = []
    for size, count in _IMAGES.items():
        out = inputs.new_folder()
        taken = _commands(inputs, count, out, _RUNS_TO_COMPARE[size])
        (calls,) = on_ranks(1, _calls, out / "shards", inputs.small_files[0], inputs.new_folder())
        columns.append(taken | calls)
    print(f"{'':<22}", *(f"{count:>8,}" for count in _IMAGES.values()))
    for name in columns[0]:
        print(f"{name:<22}", *(f"{column[name]:>8.2f}" for column in columns))
