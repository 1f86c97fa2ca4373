"""Whole jobs with `train.replay=true`, against ordinary ones."""

import os
import signal
from pathlib import Path

import pytest

import dist_ssl
from tests.rigs import jobs
from tests.rigs.jobs import Job, column, status
from tests.rigs.runs import METHODS, TINY, arguments, assert_same_state, data_for

SETTINGS = ["train.steps=12", "train.chunk_size=8", "checkpoint.every_steps=5"]
SETTINGS += ["model.backbone=tests.rigs.plugins:Small", "eval.every_epochs=0", "log.pictures=false"]


def train_each(folder, shards, *more):
    for name, method in METHODS.items():
        own = [f"run_dir={folder / name}", f"data.train={data_for(method, shards)}"]
        dist_ssl.train(TINY, [*SETTINGS, *method, *own, *more])


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_method_through_a_kill_and_a_resume(tmp_path, shards, ranks):
    ordinary, replayed = tmp_path / "ordinary", tmp_path / "replayed"
    Job(ordinary, shards, ranks=ranks, target=train_each).succeeds()
    for name, method in METHODS.items():
        command = arguments(replayed / name, shards, *SETTINGS, *method, "train.replay=true")
        with Job(*command, ranks=ranks, target=killed_in_step_7) as job:
            job.processes[0].join(job.patience)
        assert job.processes[0].exitcode == -signal.SIGKILL and "now replayed" in job.stderr
        assert status(replayed / name)["state"] == "running"
    log = (
        Job(replayed, shards, "train.replay=true", ranks=ranks, target=train_each).succeeds().stderr
    )
    assert log.count("Resuming") == log.count("now replayed") == len(METHODS)
    for name in METHODS:
        assert column(replayed / name, "loss") == column(ordinary / name, "loss")
        assert_same_state(replayed / name, ordinary / name)


def killed_in_step_7(*arguments):
    """Between two replayed passes, once the checkpoint of step 5 is whole."""
    from dist_ssl.runs import checkpoints
    from dist_ssl.training.step import Step

    take_step = Step.__call__

    def die():
        jobs.wait_until(lambda: any(run_dir.glob(f"checkpoints/step-*5/{checkpoints.CHECKSUMS}")))
        # The test kills the others.
        os.kill(os.getpid(), signal.SIGKILL if os.environ["RANK"] == "0" else signal.SIGSTOP)

    def mortal(step, batch, between_passes=lambda: None):
        turns = iter([between_passes, die] if step.state.step == 6 else [])
        return take_step(step, batch, lambda: next(turns, between_passes)())

    run_dir = Path(
        next(argument for argument in arguments if "run_dir=" in str(argument)).partition("=")[2]
    )
    Step.__call__ = mortal
    jobs.run_cli(*arguments)
