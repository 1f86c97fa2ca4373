"""SIGKILLs at random moments, against an unbroken run: on a disk, and in a bucket."""

import os
import random
import signal
import time

from benchmarks.inputs import Inputs
from tests.rigs.buckets import S3, kill_in_a_bucket
from tests.rigs.files import write_shards
from tests.rigs.jobs import column, rows, status, wait_until
from tests.rigs.runs import assert_same_state, train

KILLS_ON_A_DISK, KILLS_IN_A_BUCKET = 1000, 20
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


def in_a_bucket(inputs: Inputs) -> None:
    shards, whole = write_shards(inputs.new_folder(), [50, 31, 64, 9]), inputs.new_folder()
    with S3(inputs.new_folder()) as s3:

        def launch(*more: str, run_dir: object = "s3://bucket/run") -> object:
            disk = f"data.cache_dir={inputs.new_folder()}"
            return train(run_dir, shards, *_SETTINGS, disk, *more, ranks=2, env=s3.environment)

        in_uploads = kill_in_a_bucket(launch, s3, KILLS_IN_A_BUCKET)
        reached = max(column(s3.folder / "run", "step"))
        for run_dir in ("s3://bucket/run", whole):
            launch(f"train.stop_at_step={reached + 20}", run_dir=run_dir).succeeds()
        _assert_same(whole, s3.folder / "run")
    print(
        f"=> {KILLS_IN_A_BUCKET} kills in {reached} steps, {in_uploads} during uploads: same bits"
    )


def _assert_same(whole, killed) -> None:
    assert_same_state(whole, killed)
    for name in ("loss", "keys", "effective_rank"):
        ours, theirs = (
            [(row["step"], row[name]) for row in rows(it, name)] for it in (killed, whole)
        )
        assert ours == theirs, (
            name,
            [it for it in ours + theirs if (it in ours) != (it in theirs)],
        )


def _touched_since(path, moment: float) -> bool:
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False
