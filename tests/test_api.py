"""Training from Python: in a script, on a caller's ranks, and in a notebook."""

import json
import os
import random
import re
import shutil
import signal
import sys
import threading

import nbclient
import nbformat
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import dist_ssl
from tests.rigs import files
from tests.rigs.jobs import ROOT, Job, column, shell, status, wait_for_step
from tests.rigs.plugins import Small
from tests.rigs.runs import TINY, assert_same_state, contents


def the_process():
    """All that a call could leave behind."""
    process = psutil.Process()
    return {
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "path and arguments": [*sys.path, *sys.argv],
        "threads": {thread.name for thread in threading.enumerate()},
        "children": process.children(recursive=True),
        "files": [file.path for file in process.open_files()],
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "torch": (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark),
        "group": dist.is_initialized(),
        "scheduler": os.sched_getscheduler(0),
    }


def call_everything_twice(folder, shards, photos, test_photos):
    import torch._dynamo  # noqa: F401  (Its import sets a variable, and any optimizer imports it.)

    before = the_process()
    for name, workers in (("a", 0), ("b", 1)):
        settings = {"run_dir": folder / name, "data.train": shards, "data.workers": workers}
        settings["wandb.mode"] = "offline" if workers else "disabled"
        paused = dist_ssl.train(TINY, settings | {"train.stop_at_step": 4})
        with pytest.raises(dist_ssl.UserError, match=r"optim\.lr"):
            dist_ssl.train(TINY, settings | {"optim.lr": 0.5})
        run = dist_ssl.train(TINY, settings)
        assert (paused.state, paused.step, run.state, run.step) == ("paused", 4, "finished", 10)
        assert [row["loss"] for row in run.metrics if "loss" in row] == column(run.path, "loss")
        print(json.dumps(dist_ssl.evaluate(run, {"eval.train": photos, "eval.test": test_photos})))
        assert dist_ssl.embed(run.path, photos, folder / f"{name}-vectors").rows == 90
        assert dist_ssl.export(run.path, folder / f"{name}.safetensors").exists()
        assert the_process() == before


def test_python_gives_the_commands_results_and_leaves_nothing(
    tmp_path, shards, photos, test_photos, unbroken
):
    job = Job(tmp_path, shards, photos, test_photos, target=call_everything_twice).succeeds()
    scored = shutil.copytree(unbroken, tmp_path / "command")
    command = Job("eval", scored, f"eval.train={photos}", f"eval.test={test_photos}").succeeds()
    assert job.stdout == 2 * command.stdout
    for name in "ab":
        assert_same_state(tmp_path / name, unbroken)
        exported = (tmp_path / f"{name}.safetensors").read_bytes()
        assert exported == (unbroken / "backbone.safetensors").read_bytes()


class Pictures:
    """Each kind of item that a data set may give, with an augmentation of its own."""

    def __init__(self, first_seed=0):
        self.first_seed = first_seed

    def __len__(self):
        return 61

    def __getitem__(self, number):
        image = files.picture(self.first_seed + number)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return [image, np.asarray(image), files.encode(image), (image, 1)][number % 4]


def speckle(view):
    return view ^ np.uint8(np.random.randint(32, size=view.shape) + int(torch.randint(32, ())))


def train_own_parts(run_dir, overrides, own_group=False, **parts):
    if own_group:
        rank, size = (int(os.environ.pop(name)) for name in ("RANK", "WORLD_SIZE"))
        dist.init_process_group("gloo", f"file://{run_dir}.group", rank=rank, world_size=size)
    torch.manual_seed(dist.get_rank() if own_group else 0)  # The first rank's weights count.
    parts = {"backbone": Small(dropout=0.2), "dataset": Pictures(), **parts}
    before = {key: tensor.clone() for key, tensor in parts["backbone"].state_dict().items()}
    settings = {"run_dir": run_dir, "views.transform": speckle, "train.precision": "fp64"}
    run = dist_ssl.train(TINY, settings | overrides, **parts)
    assert run.step == overrides.get("train.stop_at_step", 10) and run.path == run_dir
    torch.testing.assert_close(parts["backbone"].state_dict(), before, rtol=0, atol=0)
    if own_group:
        dist.barrier()


def test_own_parts_give_the_same_run_on_any_layout_and_resume_exactly(tmp_path, photos):
    whole, paused, moved = (tmp_path / name for name in ("whole", "paused", "moved"))
    train_own_parts(whole, {})
    train_own_parts(paused, {"train.stop_at_step": 5, "data.workers": 1})
    before = contents(paused)
    for parts, words in (
        ({"backbone": Small(width=4, dropout=0.2)}, "model.backbone"),
        ({"dataset": Pictures(first_seed=99)}, "dataset= is not the data"),
    ):
        with pytest.raises(dist_ssl.UserError, match=words):
            train_own_parts(paused, {}, **parts)
    assert contents(paused) == before
    train_own_parts(paused, {})
    assert_same_state(whole, paused)
    Job(moved, {"train.stop_at_step": 5}, True, ranks=3, target=train_own_parts).succeeds()
    Job(moved, {"data.workers": 1}, ranks=3, target=train_own_parts).succeeds()
    assert_same_state(whole, moved, 1e-8)
    train_own_parts(tmp_path / "plain", {"views.transform": None})
    assert column(tmp_path / "plain", "loss")[0] != column(whole, "loss")[0]

    with pytest.raises(dist_ssl.UserError, match="backbone="):
        dist_ssl.embed(whole, photos, tmp_path / "vectors")
    assert (
        dist_ssl.embed(whole, photos, tmp_path / "vectors", backbone=Small(dropout=0.2)).rows == 90
    )


def train_on_a_share_each():
    dist_ssl.train(TINY, dataset=Pictures(first_seed=100 * int(os.environ["RANK"])))


def test_mistakes_raise(tmp_path, shards, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for overrides, parts, words in (
        ({"optim.lrr": 1}, {}, "Unknown key"),
        ({}, {}, "data.train is not set"),
        ({"data.train": shards}, {"dataset": Pictures()}, "not both"),
        ({"data.train": shards}, {"backbone": Small}, "instance"),
        ({"data.train": shards, "run_dir": "https://host/run"}, {}, "URL"),
    ):
        with pytest.raises(dist_ssl.UserError, match=words):
            dist_ssl.train(TINY, overrides, **parts)
    for call in (
        lambda: dist_ssl.embed("run", shards, "https://host/out"),
        lambda: dist_ssl.export("run", "hf://owner/model.safetensors"),
    ):
        with pytest.raises(dist_ssl.UserError, match="URL"):
            call()
    assert "URL" in Job("pack", shards, "https://host/set").fails()
    job = Job(ranks=2, target=train_on_a_share_each)
    assert job.wait() == [1, 1] and "dataset= differs between the ranks" in job.stderr
    assert not list(tmp_path.iterdir())


CELLS = [
    """
import numpy as np, dist_ssl
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())

class Noise:
    def __len__(self):
        return 60
    def __getitem__(self, number):
        return np.random.default_rng(number).integers(0, 256, (20, 20, 3), np.uint8)

settings = {"run_dir": "run", "data.workers": 1, "views.transform": lambda view: 255 - view,
            "train.steps": 100000, "optim.warmup_epochs": 1, "eval.every_epochs": 0}
""",
    "dist_ssl.train(TINY, settings, backbone=Net(), dataset=Noise())",
    """
import json
more = {"train.stop_at_step": json.load(open("run/status.json"))["checkpoint_step"] + 2}
dist_ssl.train(TINY, settings | more, backbone=Net(), dataset=Noise())
""",
]


def test_a_notebook_is_interrupted_saves_goes_on_and_shows_its_curves(tmp_path):
    cells = [nbformat.v4.new_code_cell(cell.replace("TINY", repr(str(TINY)))) for cell in CELLS]
    notebook = nbformat.v4.new_notebook(cells=cells)
    client = nbclient.NotebookClient(
        notebook, timeout=120, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    )

    def interrupt():
        wait_for_step(tmp_path / "run", 3)
        os.killpg(os.getpgid(status(tmp_path / "run")["pid"]), signal.SIGINT)  # as Jupyter does

    interrupter = threading.Thread(target=interrupt)
    interrupter.start()
    client.execute()
    interrupter.join()
    errors = [
        [output.ename for output in cell.outputs if "ename" in output] for cell in notebook.cells
    ]
    assert errors == [[], ["KeyboardInterrupt"], []], notebook
    assert "<polyline" in notebook.cells[2].outputs[-1].data["text/html"]
    assert status(tmp_path / "run")["state"] == "paused"
    assert column(tmp_path / "run", "step") == list(range(1, status(tmp_path / "run")["step"] + 1))


def test_the_examples(tmp_path, photos, test_photos):
    options = {"cwd": tmp_path, "env": os.environ | {"WANDB_MODE": "disabled"}}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    shown = shell(sys.executable, *torchrun, ROOT / "examples/own_parts.py", **options)
    first, last = map(float, re.search(r"step 40: .* from (\S+) to (\d\.\d\d)", shown).groups())
    assert last < first - 0.5 and "features: (1, 64)" in shown
    shown = shell(
        sys.executable,
        *torchrun,
        ROOT / "examples/choose_a_rate.py",
        photos,
        test_photos,
        **options,
    )
    assert shown.count("lr 0.006: kNN") == 2 and len(pq.read_table(tmp_path / "vectors")) == 45
    assert dist_ssl.load_backbone(tmp_path / "backbone.safetensors")[1].spec.size == 32
