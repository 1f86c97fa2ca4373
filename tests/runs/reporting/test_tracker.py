"""What W&B's real client is told, what it obeys, and what it leaves behind."""

import os
import re
import sys
import threading
from pathlib import Path

import psutil
import pytest
import wandb

from dist_ssl.config.loading import load_config
from dist_ssl.runs.reporting.reporter import Reporter
from dist_ssl.runs.reporting.tracker import Tracker, choose_run_id
from dist_ssl.runs.reporting.wandb_client import is_logged_in
from dist_ssl.storage.disk import Disk
from tests.rigs.jobs import all_gone, shell, wait_until
from tests.rigs.runs import TINY
from tests.rigs.wandb_server import steps_with


@pytest.fixture(autouse=True)
def own_client_state(tmp_path, monkeypatch, service):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_BASE_URL", service.url)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    wandb.teardown()
    yield
    wandb.teardown()


def launch(run_dir, steps, *settings):
    run_dir.mkdir(exist_ok=True)
    tracker = Tracker(load_config(str(TINY), ["wandb.mode=auto", *settings]), run_dir, "ours")
    tracker.start()
    for step in steps:
        tracker.log({"step": step, "loss": 1.0})
    return tracker


def run_the_printed_command(said, service):
    shell("bash", "-c", re.findall(r"wandb sync .*", said)[-1], env=os.environ | service.env)


def test_offline_launches_sync_whole_and_hold_no_secret(tmp_path, service, monkeypatch, capsys):
    given = {"SLURM_JWT": "s3cret", "SLURM_JOB_ID": "job-4711", "WANDB_RUN_GROUP": "their-group"}
    given |= {"WANDB_PROJECT": "their-project", "WANDB_NAME": "their-name", "WANDB_TAGS": "a,b"}
    for name, value in (given | service.env | {"WANDB_ENTITY": "their-team"}).items():
        monkeypatch.setenv(name, value)
    arguments = ["dist-ssl", "seed=4712", "model.args.hf_token=s3cret s3cret", "http://a:s3cret@b"]
    monkeypatch.setattr(sys, "argv", list(arguments))
    shell("wandb", "offline")
    run = tmp_path / "my run"
    for steps in ([1, 2], [3, 4]):
        launch(run, steps).finish("paused", 60)
    assert not service.runs and sys.argv == arguments
    run_the_printed_command(capsys.readouterr().err, service)
    assert steps_with(service.history["ours"], "loss") == [1, 2, 3, 4]
    names = ("project", "entity", "displayName", "groupName", "tags")
    theirs = ["their-project", "their-team", "their-name", "their-group", ["a", "b"]]
    assert [service.runs["ours"][name] for name in names] == theirs
    written = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    for content in (written, b"".join(service.received)):
        assert b"job-4711" in content and b"seed=4712" in content and b"s3cret" not in content


def test_wandb_disabled_is_obeyed(tmp_path, capsys):
    shell("wandb", "disabled")
    launch(tmp_path / "run", [1]).finish("finished", 60)
    assert not list((tmp_path / "run").iterdir()) and not capsys.readouterr().err


def test_what_an_outage_held_back_is_sent_by_the_printed_command(
    tmp_path, service, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_API_KEY", service.env["WANDB_API_KEY"])
    monkeypatch.setenv("WANDB_PROJECT", "in-the-environment")
    before = set(psutil.Process().children(recursive=True))
    tracker = launch(tmp_path / "run", [], "wandb.project=in-the-config")
    wait_until(lambda: service.url in capsys.readouterr().err)
    started = set(psutil.Process().children(recursive=True)) - before
    service.down = True
    for step in (1, 2, 3):
        tracker.log({"step": step, "loss": 1.0})
    tracker.finish("finished", 3)
    assert len(started) >= 2 and wait_until(lambda: all_gone(started), 5)
    service.down = False
    run_the_printed_command(capsys.readouterr().err, service)
    assert steps_with(service.history["ours"], "loss") == [1, 2, 3]
    assert service.runs["ours"]["project"] == "in-the-config"


def test_a_login_by_an_older_client_counts(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")  # Only files are read.
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert not is_logged_in()
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai login user password {'k' * 40}\n")
    assert is_logged_in()


def test_a_close_leaves_nothing_and_spares_the_callers_run(tmp_path):
    def traces():
        me = psutil.Process()
        threads, children = set(threading.enumerate()), set(me.children(recursive=True))
        return threads, children, me.num_fds(), dict(os.environ), list(sys.argv), sys.exit

    config = load_config(str(TINY), ["wandb.mode=offline"])
    with wandb.init(mode="offline", id="theirs", settings={"console": "off"}) as theirs:
        theirs.summary.get("loss")  # Waits until the client has settled.
        before = traces()
        # The second is a sweep's trial, whose run the caller has opened.
        for run_id, loss in (("ours", None), ("theirs", 0.5)):
            (tmp_path / run_id).mkdir()
            reporter = Reporter(Disk(tmp_path / run_id), config, 1, None, run_id)
            reporter.log({"step": 1, "loss": 0.5})
            reporter.finish_tracking("finished")
            reporter.close()
            assert traces() == before
            assert wandb.run is theirs and theirs.summary.get("loss") == loss
        theirs.log({"goes": "on"})
    assert [path.name for path in tmp_path.glob("*/wandb/offline-*/*.wandb")] == ["run-ours.wandb"]


def test_a_client_that_dies_is_said_once(tmp_path, capsys):
    tracker = launch(tmp_path, [1], "wandb.mode=offline")
    tracker._client.kill()
    wait_until(lambda: "W&B failed" in capsys.readouterr().err)
    tracker.log({"step": 2, "loss": 1.0})
    tracker.finish("finished", 60)
    assert not capsys.readouterr().err and not any(thread.is_alive() for thread in tracker._threads)


def test_a_run_keeps_its_id_but_in_a_sweep(monkeypatch):
    assert choose_run_id(None) != choose_run_id(None)
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    assert (choose_run_id(None), choose_run_id("earlier")) == ("given", "earlier")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert choose_run_id("earlier") == "given"
