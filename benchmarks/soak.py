"""100 SIGKILLs at random moments on 3 ranks, against an unbroken run."""

import os
import random
import signal
import time

from benchmarks.inputs import Inputs
from tests.rigs.files import write_shards
from tests.rigs.jobs import column, status, wait_until
from tests.rigs.runs import assert_same_state, train

KILLS = 100


def run(inputs: Inputs) -> None:
    shards = write_shards(inputs.new_folder(), [50, 31, 64, 9])
    settings = ["method.name=byol", "train.chunk_size=8", "train.steps=1000", "data.workers=1"]
    settings += ["checkpoint.every_steps=2", "eval.every_epochs=2"]
    whole, killed = inputs.new_folder(), inputs.new_folder()
    chance, in_saves = random.Random(0), 0
    saving = killed / "checkpoints/.writing"
    for number in range(KILLS):
        started = time.time()
        with train(killed, shards, *settings, ranks=3) as job:
            if number % 10:  # One kill in ten lands in the start-up.
                wait_until(lambda: "loss" in job.stderr)
            time.sleep(chance.uniform(0, 0.5 if number % 10 else 2))
            while number % 3 == 1 and not _touched_since(saving, started):
                assert time.time() < started + 60, job.stderr
            assert job.processes[0].is_alive(), job.stderr
            if number % 4 == 0:  # The others must end by themselves.
                os.kill(chance.choice(job.pids), signal.SIGKILL)
                if "loss" in job.stderr:
                    job.wait(60)
        in_saves += _touched_since(saving, started)
    reached = status(killed)["step"]
    for run_dir in (killed, whole):
        train(run_dir, shards, *settings, f"train.stop_at_step={reached + 20}", ranks=3).succeeds()
    assert_same_state(whole, killed)
    assert all(column(whole, name) == column(killed, name) for name in ("step", "loss", "keys"))
    print(f"=> {KILLS} kills in {reached} steps, {in_saves} during a save: same bits as unbroken")


def _touched_since(path, moment: float) -> bool:
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False
