"""A rank that waits inside its device for a lost one, as it would on a GPU."""

import os
import signal
import time

import pytest

from dist_ssl.distributed.processes.background import Background
from dist_ssl.distributed.world import joining
from dist_ssl.job import watchdog
from dist_ssl.job.monitoring.monitor import Monitor
from tests.rigs import jobs
from tests.rigs.jobs import status, wait_for_step
from tests.rigs.runs import LONG, train


def as_on_a_gpu(*arguments):
    watchdog.may_wait_unawares = lambda _: True
    watchdog._SECONDS_BETWEEN_PINGS, watchdog._SECONDS_OF_GRACE, row = 0.05, 0.2, Monitor.row

    def row_or_wait_for_ever(monitor, *args):
        if str(monitor.state.step) == os.environ.get("WAITS_AT"):
            time.sleep(600)
        return row(monitor, *args)

    Monitor.row = row_or_wait_for_ever
    jobs.run_cli(*arguments)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_it_ends_near_the_timeout_and_the_run_has_failed_in_plain_words(tmp_path, shards, number):
    options = {"ranks": 2, "target": as_on_a_gpu, "env": {"WAITS_AT": 3}}
    with train(tmp_path, shards, *LONG, "train.timeout=3", **options) as job:
        wait_for_step(tmp_path, 2)
        time.sleep(0.3)
        os.kill(job.pids[1], number)
        job.processes[0].join(20)
        assert job.processes[0].exitcode == 1
    assert status(tmp_path)["state"] == "failed"
    assert "Another rank has died" in status(tmp_path)["error"] and "Traceback" not in job.stderr


def test_it_leaves_a_healthy_job_alone(tmp_path, shards):
    train(tmp_path / "watched", shards, "train.steps=4", ranks=2, target=as_on_a_gpu).succeeds()
    assert status(tmp_path / "watched")["state"] == "finished"


def errors_of_two_waits_for_a_silent_rank(folder):
    with joining(2) as world:
        if world.rank:
            time.sleep(600)
        first = Background(lambda: world.link.greatest([0], 1))
        time.sleep(1)
        second = Background(lambda: world.link.greatest([0], 2))
        said = [str(world.explain(wait.exception())) for wait in (first, second)]
        (folder / "said").write_text("\n".join(said))
        os._exit(0)


def test_a_wait_that_another_waits_timeout_breaks_off_is_explained_too(tmp_path):
    with jobs.Job(tmp_path, ranks=2, target=errors_of_two_waits_for_a_silent_rank) as job:
        job.processes[0].join(60)
    first, second = (tmp_path / "said").read_text().splitlines()
    assert first.startswith("Another rank") and second.startswith("Another rank")
