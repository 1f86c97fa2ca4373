"""Faults at random moments, against an unbroken run: kills on a disk, and all kinds in a bucket."""

import os
import random
import signal
import time
from collections.abc import Iterable
from unittest import mock

from benchmarks.inputs import Inputs
from tests.rigs.bucket_faults import Trial
from tests.rigs.buckets import Minio
from tests.rigs.files import write_shards
from tests.rigs.jobs import column, rows, status, wait_until
from tests.rigs.runs import assert_same_state, train

KILLS_ON_A_DISK = 1000
RUNS_IN_A_BUCKET, FAULTS_IN_A_RUN = 4, 50
_SETTINGS = ["method.name=byol", "train.chunk_size=8", "train.steps=100000", "eval.every_epochs=2"]
_SETTINGS += ["checkpoint.every_steps=2", "optim.warmup_epochs=10", "log.pictures=false"]


def on_a_disk(inputs: Inputs) -> None:
    shards = write_shards(inputs.new_folder(), [50, 31, 64, 9])
    whole, killed = inputs.new_folder(), inputs.new_folder()
    chance, in_saves = random.Random(0), 0
    saving = killed / "checkpoints/.writing"
    for number in range(KILLS_ON_A_DISK):
        started, workers = time.time(), f"data.workers={int(number % 25 == 1)}"
        with train(killed, shards, *_SETTINGS, workers, ranks=2) as job:
            if number % 10:  # One kill in ten lands in the start-up.
                wait_until(lambda: "loss" in job.stderr)
            time.sleep(chance.uniform(0, 0.15 if number % 10 else 0.7))
            while number % 3 == 1 and not _touched_since(saving, started):
                assert time.time() < started + 60, job.stderr
                time.sleep(0.001)
            assert job.processes[0].is_alive(), job.stderr
            if number % 8 == 3:  # The other must end by itself.
                os.kill(chance.choice(job.pids), signal.SIGKILL)
                if "loss" in job.stderr:
                    job.wait(60)
        in_saves += _touched_since(saving, started)
        if number % 100 == 99:
            print(f"{number + 1} kills, at step {status(killed)['step']}", flush=True)
    reached = max(column(killed, "step"))
    for run_dir in (killed, whole):
        train(run_dir, shards, *_SETTINGS, f"train.stop_at_step={reached + 20}", ranks=2).succeeds()
    _assert_same(whole, killed)
    print(f"=> {KILLS_ON_A_DISK} kills in {reached} steps, {in_saves} during a save: same bits")


def in_a_bucket(inputs: Inputs, seeds: Iterable[int] = range(1, 1 + RUNS_IN_A_BUCKET)) -> None:
    shards = write_shards(inputs.new_folder(), [50, 31, 64, 9])
    for seed in seeds:
        folder = inputs.new_folder()
        with Minio(folder / "server") as s3, mock.patch.dict(os.environ, s3.environment):
            trial = Trial(s3, folder, shards, seed)
            steps = trial.run(FAULTS_IN_A_RUN)
        print(", ".join(f"{kind}: {count}" for kind, count in sorted(trial.counts.items())))
        print(f"=> {FAULTS_IN_A_RUN} faults in {steps} steps: nothing lost, same bits", flush=True)


def _assert_same(whole, killed) -> None:
    assert_same_state(whole, killed)
    for name in ("loss", "keys", "effective_rank"):
        ours, theirs = (
            [(row["step"], row[name]) for row in rows(run, name)] for run in (killed, whole)
        )
        assert ours == theirs, (
            name,
            [row for row in ours + theirs if (row in ours) != (row in theirs)],
        )


def _touched_since(path, moment: float) -> bool:
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False
