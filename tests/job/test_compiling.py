"""A job while it compiles, which can take minutes."""

import os
import signal
import time
from pathlib import Path

import pytest

from dist_ssl import compiling
from dist_ssl.runs import checkpoints
from tests.rigs import jobs
from tests.rigs.jobs import column, status, wait_until
from tests.rigs.runs import assert_same_state, train

SETTINGS = ["model.backbone=tests.rigs.plugins:Small", "train.precision=fp64", "train.steps=6"]
SETTINGS += ["train.chunk_size=8", "optim.freeze_backbone_epochs=1", "eval.every_epochs=0"]


def with_a_cold_last_rank(*args):
    """From the step that COLD_FROM names, that rank's first graph takes COLD_SECONDS."""

    def backend(graph, _):
        cold, is_last = Path("cold"), int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
        step = max(column("run", "step"), default=0)
        if is_last and step >= int(os.environ["COLD_FROM"]) and not cold.exists():
            cold.touch()
            for _ in range(10 * int(os.environ["COLD_SECONDS"])):
                time.sleep(0.1)
        return graph.forward

    compiling.OPTIONS = {"backend": backend}
    jobs.run_cli(*args)


def compiled(folder, shards, *settings, ranks, **env):
    options = {"ranks": ranks, "target": with_a_cold_last_rank, "cwd": folder, "env": env}
    return train("run", shards, *SETTINGS, "train.compile=true", *settings, **options)


def test_a_cold_rank_does_not_run_down_the_timeout(tmp_path, shards):
    job = compiled(tmp_path, shards, "train.timeout=3", ranks=2, COLD_FROM=0, COLD_SECONDS=6)
    # Steps 1 and 5 compile, and so say nothing of the time left.
    lines = [line for line in job.succeeds().stderr.splitlines() if " loss " in line]
    assert ["left" in line for line in lines] == [False, True, True, True, False, True]
    train(tmp_path / "eager", shards, *SETTINGS).succeeds()
    assert (tmp_path / "cold").exists()
    assert_same_state(tmp_path / "run", tmp_path / "eager", 1e-8)


@pytest.mark.parametrize(("ranks", "step"), [(1, 0), (2, 3)])
def test_a_stop_signal_does_not_wait_for_the_compiler(tmp_path, shards, ranks, step):
    """The second time, it compiles for the thawed backbone, and the steps before are kept."""
    with compiled(tmp_path, shards, ranks=ranks, COLD_FROM=step, COLD_SECONDS=600) as job:
        wait_until((tmp_path / "cold").exists)
        os.kill(job.pids[0], signal.SIGTERM)
        assert job.wait(5) == [128 + signal.SIGTERM] * ranks
    assert status(tmp_path / "run")["state"] == "interrupted" and "Traceback" not in job.stderr
    assert list(checkpoints.saved(tmp_path / "run")) == ([4] if step else [])
    train(tmp_path / "run", shards, *SETTINGS).succeeds()
    assert column(tmp_path / "run", "step") == list(range(1, 7))
