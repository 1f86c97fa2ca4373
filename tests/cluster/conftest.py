import os
import signal
import uuid
from contextlib import suppress

import pytest

from tests.rigs.jobs import shell
from tests.rigs.runs import train

# Long enough to be interrupted twice, and gentle enough that rounding does not grow.
SETTINGS = ["train.precision=fp64", "train.steps=600", "optim.name=sgd", "optim.lr=0.002"]
SETTINGS += ["checkpoint.every_steps=10", "eval.every_epochs=0", "train.timeout=20"]
SETTINGS += ["model.backbone=tests.rigs.plugins:Small"]


def kill_all_in(namespace):
    """Only this test's processes are in its namespace."""
    for pid in shell("ip", "netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.fixture(scope="module")
def new_namespace():
    assert os.geteuid() == 0, "the cluster tests need root"
    names = []

    def make():
        names.append(f"dist-ssl-{uuid.uuid4().hex[:6]}")
        shell("ip", "netns", "add", names[-1])
        shell("ip", "-n", names[-1], "link", "set", "lo", "up")
        return names[-1]

    yield make
    for name in names:
        kill_all_in(name)
        shell("ip", "netns", "del", name)


@pytest.fixture(scope="session")
def one_process(tmp_path_factory, shards):
    run_dir = tmp_path_factory.mktemp("one-process")
    train(run_dir, shards, *SETTINGS).succeeds()
    return run_dir
