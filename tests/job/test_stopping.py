"""Signals, kills, dead ranks and faults in the middle of a run."""

import json
import os
import re
import resource
import signal
import time

import psutil
import pytest

from dist_ssl.runs import checkpoints
from tests.rigs import jobs
from tests.rigs.jobs import Job, Torchrun, all_gone, column, status, wait_for_step, wait_until
from tests.rigs.runs import LONG, TINY, arguments, assert_same_state, contents, final_state, train

SMALL = "model.backbone=tests.rigs.plugins:Small"
TROUBLED = "method.name=tests.rigs.plugins:Troubled"


def assert_saved_once_where_it_stopped(run_dir):
    assert status(run_dir)["state"] == "interrupted"
    assert (
        list(checkpoints.saved(run_dir))
        == [status(run_dir)["step"]]
        == column(run_dir, "step")[-1:]
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_to_one_ranks_group_stops_all(tmp_path, shards, number):
    with train(tmp_path, shards, *LONG, "data.workers=1", ranks=2) as job:
        wait_for_step(tmp_path, 3)
        os.killpg(job.pids[1], number)
        assert job.wait() == [128 + number] * 2
    assert job.stderr.count("Stopped by signal") == 1 and "Traceback" not in job.stderr
    assert_saved_once_where_it_stopped(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_torchrun(tmp_path, shards, number):
    with Torchrun(*arguments(tmp_path, shards, *LONG, "data.workers=1"), ranks=2) as job:
        wait_for_step(tmp_path, 3)
        family = job.family()
        if number == signal.SIGTERM:
            job.process.terminate()  # the script passes it on
        elif number == signal.SIGINT:
            os.killpg(job.process.pid, number)  # Ctrl-C
        else:
            job.launcher().send_signal(number)
        job.process.wait(60)
        wait_until(lambda: all_gone(family), 10)
    assert_saved_once_where_it_stopped(tmp_path)


def test_torchrun_restarts_a_killed_rank_and_takes_all_with_it_when_killed(tmp_path, shards):
    settings = [*LONG, "data.workers=1", "checkpoint.every_steps=2"]
    with Torchrun(*arguments(tmp_path, shards, *settings), ranks=2) as job:
        wait_until(lambda: status(tmp_path).get("checkpoint_step"))
        os.kill(status(tmp_path)["pid"], signal.SIGKILL)
        wait_until(lambda: "Resuming" in job.output)
        wait_for_step(tmp_path, status(tmp_path)["step"] + 5)
        family = job.family()
        psutil.Process(status(tmp_path)["pid"]).parent().kill()
        wait_until(lambda: all_gone(family), 15)
    assert column(tmp_path, "step") == list(range(1, len(column(tmp_path, "step")) + 1))
    assert json.loads(Job("status", tmp_path, "--json").succeeds().stdout)["state"] == "died"


def test_the_launch_script_does_not_retry_a_mistake(tmp_path, shards):
    with Torchrun(*arguments(tmp_path, shards, "optim.lrr=1"), ranks=2) as job:
        assert job.process.wait(60) == 2
    assert job.output.count("Error: Unknown key optim.lrr") <= 2
    with Torchrun("train", TINY, ranks=1) as job:
        assert job.process.wait(60) == 2 and "run_dir=" in job.output


def test_a_step_too_long_for_the_grace_is_dropped(tmp_path, shards):
    settings, slow = [SMALL, "train.chunk_size=2", "method.name=dino"], tmp_path / "slow"
    train(tmp_path / "whole", shards, *settings).succeeds()
    train(tmp_path / "run", shards, *settings, "train.stop_at_step=2").succeeds()
    slow.touch()
    with train(tmp_path / "run", shards, *settings, env={"SLOW_WHILE": slow}) as job:
        wait_until(slow.with_suffix(".seen").exists)
        os.kill(job.pids[0], signal.SIGTERM)
        job.wait(25)  # The step would take 13 s.
    assert (status(tmp_path / "run")["state"], status(tmp_path / "run")["step"]) == (
        "interrupted",
        2,
    )
    train(tmp_path / "run", shards, *settings).succeeds()
    assert_same_state(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stuck_rank_ends_the_job(tmp_path, shards, number):
    with train(tmp_path, shards, *LONG, "train.timeout=3", ranks=2) as job:
        wait_for_step(tmp_path, 2)
        os.kill(job.pids[1], number)
        job.processes[0].join(20)
        assert job.processes[0].exitcode == 1
    assert "Another rank has died" in status(tmp_path)["error"] and "Traceback" not in job.stderr


def test_a_dead_loader_saves_and_stops_all_ranks(tmp_path, shards):
    with train(tmp_path, shards, *LONG, "data.workers=1", ranks=2) as job:
        wait_for_step(tmp_path, 2)
        for worker in psutil.Process(job.pids[1]).children():
            worker.kill()
        assert "loader process died" in job.fails(1)
    assert list(checkpoints.saved(tmp_path)) == [status(tmp_path)["step"]]


def test_a_second_launch_is_refused_and_status_tells_live_from_dead(tmp_path, shards):
    with train(tmp_path, shards, *LONG) as job:
        wait_for_step(tmp_path, 2)
        shown = Job("status", tmp_path).succeeds().stdout
        assert re.search(r"state +running", shown) and "time left" in shown and "images/s" in shown
        os.kill(job.pids[0], signal.SIGSTOP)
        time.sleep(0.1)
        before = contents(tmp_path)
        assert "in use" in train(tmp_path, shards, *LONG).fails()
        assert contents(tmp_path) == before
    assert "died without a word" in Job("status", tmp_path).succeeds().stdout


def run_on_another_host(*args):
    jobs.socket.gethostname = lambda: "elsewhere"
    jobs.run_cli(*args)


def test_a_run_on_another_host_blocks_only_while_it_lives(tmp_path, shards):
    train(tmp_path, shards, *LONG, "train.stop_at_step=2").succeeds()
    with train(tmp_path, shards, *LONG, target=run_on_another_host) as job:
        wait_for_step(tmp_path, 4)
        assert "on elsewhere" in train(tmp_path, shards, *LONG).fails()
        # As a lock server would, keep the lock of a host that has been silent for long.
        os.kill(job.pids[0], signal.SIGSTOP)
        time.sleep(0.1)
        (tmp_path / "status.json").write_text(json.dumps(status(tmp_path) | {"updated": 0}))
        train(tmp_path, shards, *LONG, "train.stop_at_step=4").succeeds()
        before = contents(tmp_path)
        os.kill(job.pids[0], signal.SIGCONT)
        assert "taken over" in job.fails()
        assert contents(tmp_path) == before


def test_a_non_finite_loss_stops_the_run_and_a_branch_goes_on(tmp_path, shards):
    settings = [TROUBLED, "log.every_steps=100", "checkpoint.every_steps=2"]
    message = train(tmp_path / "run", shards, *settings, ranks=2, env={"NAN_AT": 5}).fails(1)
    assert "step 5" in message and "train.branch_from" in message
    assert list(checkpoints.saved(tmp_path / "run")) == [2, 4]
    assert all(tensor.isfinite().all() for tensor in final_state(tmp_path / "run").values())

    branch = [TROUBLED, f"train.branch_from={tmp_path}/run/checkpoints/step-00000004"]
    train(tmp_path / "whole", shards, TROUBLED, ranks=2).succeeds()
    train(tmp_path / "same", shards, *branch, ranks=2).succeeds()
    assert_same_state(tmp_path / "whole", tmp_path / "same")
    train(tmp_path / "other", shards, *branch, "optim.name=sgd", "train.steps=7").succeeds()
    assert column(tmp_path / "other", "keys") == column(tmp_path / "whole", "keys")[4:7]
    assert "seed" in train(tmp_path / "refused", shards, *branch, "seed=1").fails()


def test_a_collapse_is_warned_of_once_and_a_healthy_run_is_not(tmp_path, shards):
    job = train(tmp_path / "flat", shards, TROUBLED, env={"COLLAPSE": 1}, ranks=2).succeeds()
    assert job.stderr.count("collapsed") == 1
    assert "collapsed" in (tmp_path / "flat/report.html").read_text()
    assert "Warning" not in train(tmp_path / "fine", shards, TROUBLED).succeeds().stderr


def run_with_a_full_disk(*args):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
    jobs.run_cli(*args)


def test_a_full_disk_loses_nothing(tmp_path, shards, unbroken):
    train(tmp_path, shards, "train.stop_at_step=3").succeeds()
    settings = "checkpoint.every_steps=2", "log.pictures=false"  # So that the report still fits.
    job = train(tmp_path, shards, *settings, ranks=2, target=run_with_a_full_disk)
    assert "File too large" in job.fails(1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]
    train(tmp_path, shards).succeeds()
    assert_same_state(tmp_path, unbroken)
