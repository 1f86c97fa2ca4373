"""The shipped script on a real Slurm with two nodes, in a namespace that has only loopback."""

import os
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.cluster.conftest import SETTINGS
from tests.rigs.jobs import ROOT, shell, status, wait_for_step, wait_until
from tests.rigs.runs import arguments, assert_same_state

pytestmark = pytest.mark.cluster
ENDED = ("COMPLETED", "FAILED", "CANCELLED")


class Slurm:
    def __init__(self, folder, namespace):
        self.folder, self.namespace, host = folder, namespace, socket.gethostname().split(".")[0]
        self.environment = os.environ | {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "MASTER_ADDR": "127.0.0.1",
            "NODE_ADDR": "127.0.0.1",
            "NPROC_PER_NODE": "1",
            "PYTHON": sys.executable,
            "SLOW_WHILE": f"{folder}/slow",
        }
        for name in ("state", "n1", "n2"):
            (folder / name).mkdir()
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=n[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
""")
        # Slurm resolves 127.0.0.1 only if the machine has some other address too.
        self("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")
        self("mungekey", "-c", "-k", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self("munged", f"--socket={folder}/munge.sock", *files)
        self("slurmctld", "-c")
        for node in ("n1", "n2"):
            self("slurmd", "-N", node)
        wait_until(lambda: self("sinfo", "-hN", "-p", "main", "-o", "%T").split() == ["idle"] * 2)

    def __call__(self, *command):
        return shell(
            "ip", "netns", "exec", self.namespace, *command, env=self.environment, cwd=ROOT
        )

    def submit(self, run, shards, *settings, options=()):
        job = ["launch/slurm.sh", *arguments(run, shards, *SETTINGS, *settings)[1:]]
        return self(
            "sbatch", "--parsable", "--nodes=2", f"--output={run}.log", *options, *job
        ).strip()

    def show(self, job):
        time.sleep(0.3)
        fields = dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))
        if fields["JobState"] == "PENDING" and fields["Reason"] == "BeginTime":
            time.sleep(3)  # The nodes refuse a launch from the second in which the last one ended.
            self("scontrol", "update", f"JobId={job}", "StartTime=now")  # Else it waits 2 minutes.
        return fields["JobState"], int(fields["Restarts"])

    def outcome(self, job):
        wait_until(lambda: self.show(job)[0] in ENDED, 400)
        return self.show(job)


@pytest.fixture(scope="module")
def slurm(new_namespace):
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)  # munged insists.
    yield Slurm(folder, new_namespace())
    print((folder / "controller.log").read_text())
    shutil.rmtree(folder, ignore_errors=True)


def test_it_comes_back_after_the_time_limit_a_preemption_and_a_lost_node(
    tmp_path, shards, slurm, one_process
):
    run, slow = tmp_path / "run", slurm.folder / "slow"

    def trains_again(restarts):
        wait_until(lambda: slurm.show(job) == ("RUNNING", restarts), 300)
        wait_until(lambda: Path(f"{run}.log").read_text().count("Run folder") > restarts, 150)
        wait_for_step(run, status(run)["step"] + 3)

    slow.touch()
    # The script asks for its signal three minutes before the limit.
    job = slurm.submit(run, shards, "checkpoint.every_steps=2", options=["--time=5"])
    wait_until(lambda: status(run).get("state") == "interrupted", 200)
    assert status(run)["checkpoint_step"] == status(run)["step"] > 0
    trains_again(1)
    slurm(
        "sbatch",
        "--partition=urgent",
        "--nodes=2",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    )
    trains_again(2)
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    slurm("scontrol", "update", "NodeName=n2", "State=RESUME")
    slow.unlink()
    assert slurm.outcome(job) == ("COMPLETED", 3)
    assert (status(run)["state"], status(run)["world_size"]) == ("finished", 2)
    assert_same_state(run, one_process, 1e-8)


def test_it_stays_away_after_scancel(tmp_path, shards, slurm):
    job = slurm.submit(tmp_path / "run", shards, "train.steps=100000")
    wait_for_step(tmp_path / "run", 3)
    slurm("scancel", job)
    assert slurm.outcome(job) == ("CANCELLED", 0)
    assert status(tmp_path / "run")["state"] == "interrupted"


def test_it_stays_away_after_a_pause_or_a_mistake(tmp_path, shards, slurm):
    run = tmp_path / "run"
    assert slurm.outcome(slurm.submit(run, shards, "train.stop_at_step=3")) == ("COMPLETED", 0)
    assert slurm.outcome(slurm.submit(run, shards, "optim.lr=1")) == ("FAILED", 0)


def test_it_gives_up_after_three_launches_with_no_progress(tmp_path, shards, slurm):
    job = slurm.submit(tmp_path / "run", shards, "optim.lr=1e30", "train.precision=fp32")
    assert slurm.outcome(job) == ("FAILED", 2)
    assert "Three launches" in (tmp_path / "run.log").read_text()
