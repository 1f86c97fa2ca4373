"""W&B with the real client, the console and the report."""

import json
import os
import pty
import re
import subprocess
import sys

import yaml

from dist_ssl.config.loading import load_config
from dist_ssl.job.monitoring import alarms
from dist_ssl.runs.reporting.curves import Curve
from dist_ssl.runs.reporting.dashboard import build_workspace
from tests.rigs import files, jobs
from tests.rigs.jobs import ROOT, Job, column, rows, status, wait_for_step, wait_until
from tests.rigs.runs import arguments, assert_same_state, train
from tests.rigs.wandb_server import steps_with

ONLINE = "wandb.mode=auto"


def test_one_online_run_through_a_resume_and_an_outage(tmp_path, shards, service):
    run = tmp_path / "run"
    settings = [ONLINE, f"eval.train={shards}", f"eval.test={shards}", "checkpoint.every_steps=4"]
    settings += ["train.steps=100000", "eval.every_epochs=2"]
    train(run, shards, *settings, "train.stop_at_step=6", ranks=2, env=service.env).succeeds()
    # The resume starts before the last step that W&B has.
    (run / "checkpoints/step-00000006/state.json").write_text("")
    with train(run, shards, *settings, env=service.env) as job:
        wait_until(lambda: service.url in job.stderr)
        service.down = True
        wait_until(lambda: service.refused)
        wait_for_step(run, max(column(run, "step")) + 10)
        service.down = False
        os.kill(job.pids[0], 15)
        job.wait()
    last = status(run)["step"]
    assert [row["step"] for row in rows(run)] == list(range(1, last + 1))
    assert list(service.runs) == [status(run)["wandb_id"]]
    history = service.history[status(run)["wandb_id"]]
    assert steps_with(history, "loss") == [*range(1, 7), *range(5, last + 1)]
    assert steps_with(history, "knn_top1")[:2] == [0, 8]
    assert service.endings[status(run)["wandb_id"]] == {"preempting": True, "exitcode": 1}
    sent = b"".join(service.received)
    assert b"batch_size" in sent and b"media/images" not in sent and b'"keys"' not in sent


def test_pictures_and_alerts_are_sent_when_asked_for(tmp_path, shards, service):
    settings = [ONLINE, "wandb.images=true", "method.name=tests.rigs.plugins:Troubled"]
    train(tmp_path, shards, *settings, env=service.env | {"COLLAPSE": 1}).succeeds()
    (history,) = service.history.values()
    assert steps_with(history, "pairs") == [0] and steps_with(history, "neighbours") == [
        0,
        4,
        8,
        10,
    ]
    assert b"have collapsed" in b"".join(service.received)


def test_offline_with_no_key_and_one_id_for_all_launches(tmp_path, shards, unbroken):
    for stop in (3, 10):
        job = train(
            tmp_path,
            shards,
            "wandb.mode=online",
            "wandb.artifact=true",
            f"train.stop_at_step={stop}",
        )
        assert "logging offline" in job.succeeds().stderr
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{status(tmp_path)['wandb_id']}.wandb"
    assert b"grad_norm" in first.read_bytes()
    assert [b"backbone.safetensors" in file.read_bytes() for file in (first, second)] == [
        False,
        True,
    ]
    assert_same_state(tmp_path, unbroken)


def run_with_little_patience(*args):
    from dist_ssl.runs.reporting import tracker

    tracker._SECONDS_TO_CONNECT = 2
    jobs.run_cli(*args)


def test_an_unreachable_service_costs_no_row(tmp_path, shards, service):
    service.down = True
    job = train(
        tmp_path, shards, ONLINE, env=service.env, target=run_with_little_patience
    ).succeeds()
    assert "logging offline" in job.stderr and len(rows(tmp_path)) == 10, job.stderr


def test_sweep_trials_are_runs_of_their_own(tmp_path, shards, service):
    sweep = yaml.safe_load((ROOT / "launch/sweep.yaml").read_text())
    assert sweep["metric"] == {"name": "knn_top1", "goal": "maximize"}
    config, *settings = sweep["command"][3:-1]
    assert load_config(
        config, [*settings, *(f"{key}=0.1" for key in sweep["parameters"])]
    ).eval.test
    for trial in ("first", "second"):
        agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_PROJECT": "dist-ssl"}
        job = train(tmp_path, shards, ONLINE, "optim.lr=1e-05", ranks=2, env=service.env | agent)
        assert "Resuming" not in job.succeeds().stderr
        assert max(column(tmp_path / trial, "lr")) == 1e-5
        assert steps_with(service.history[trial], "loss") == list(range(1, 11))


def test_the_dashboard_charts_what_a_run_logs(unbroken):
    workspace = build_workspace("team", "project")
    charted = {
        str(getattr(y, "name", y))
        for section in workspace.sections
        for panel in section.panels
        for y in panel.y
    }
    logged = {name for row in rows(unbroken, "step") for name in row}
    with_labels_or_masks = {"knn_top1", "miou", "head_top1", "head_miou", "train_accuracy"}
    assert charted - logged == {*with_labels_or_masks, "device_memory_gb"}
    assert "not logged in" in Job("dashboard", "team").fails()


def run_impatient_for_data(*args):
    from dist_ssl.data.loading.reading import Reader

    read = Reader.read
    Reader.read = lambda *inputs: jobs.time.sleep(0.3) or read(*inputs)
    alarms._SECONDS_OF_WAITING_TO_WARN = 0.5
    jobs.run_cli(*args)


def test_waiting_for_data_is_warned_of(tmp_path, shards):
    job = train(tmp_path, shards, "eval.every_epochs=0", target=run_impatient_for_data).succeeds()
    assert job.stderr.count("waiting for data") == 1 and "data.workers" in job.stderr


def test_names_are_shown_as_text_under_a_terminals_progress_bar(tmp_path):
    photos = files.write_photos(tmp_path / "photos", 15)
    (photos / "ant/[bold]\x1b[2J.png").write_bytes(b"")
    run = tmp_path / "<img src=x>[red]"
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "dist_ssl", *arguments(run, photos, "wandb.name=<script>")]
    process = subprocess.Popen(
        command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "400"}
    )
    os.close(terminal)
    shown = b""
    with jobs.suppress(OSError):
        while part := os.read(ours, 4096):
            shown += part
    assert process.wait() == 0
    assert rb"[bold]\x1b[2J.png" in shown and b"<img src=x>[red]" in shown
    assert "━".encode() in shown and not re.search(rb"step \d+/10  loss", shown)
    report = (run / "report.html").read_text()
    assert "&lt;img src=x&gt;" in report and "<script" not in report and "<img src=x" not in report
    assert (
        json.loads(Job("status", run, "--json").succeeds().stdout)["training"]["bad_samples"] == 1
    )


def test_curves_stay_small_and_keep_their_ends():
    curve = Curve()
    for step in range(100_000):
        curve.add(step, step)
    assert (
        300 <= len(curve.points) <= 601
        and curve.points[0][0] == 0
        and curve.points[-1][0] == 99_999
    )
