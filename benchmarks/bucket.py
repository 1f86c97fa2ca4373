"""Training with its run in a slow bucket, against the same run on a disk.

A machine's speed drifts by far more than the cost. So the jobs take turns of a tenth of a second on
one core, and a second job on a disk shows what noise is left. The uploads share that core too.
"""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean, stdev

from benchmarks.inputs import Inputs
from benchmarks.measure import verdict
from dist_ssl.job.outputs import Outputs
from tests.rigs.buckets import Minio
from tests.rigs.jobs import Job, run_cli, wait_until

_SECONDS_TO_ANSWER = _SECONDS_IN_A_TURN = 0.1
_BLOCKS, _TURNS_IN_A_BLOCK = 8, 100
# A checkpoint about every ten seconds, where the default is ten minutes.
_SETTINGS = ["train.steps=100000", "checkpoint.every_steps=100", "checkpoint.milestones=0"]
_SETTINGS += ["data.workers=0", "eval.every_epochs=0", "wandb.mode=disabled"]


class _SlowServer(Minio):
    """Its delay counts only the time in which its job runs."""

    is_its_turn = True

    def hold_answer(self) -> None:
        waited = 0.0
        while waited < _SECONDS_TO_ANSWER:
            started = time.monotonic()
            time.sleep(0.005)
            waited += time.monotonic() - started if self.is_its_turn else 0


def _counting_steps(tally: Path, core: int, *arguments: str) -> None:
    """Adds a byte to `tally` at each step."""
    os.sched_setaffinity(0, {core})
    with suppress(PermissionError):
        os.nice(-20)
    file, reached = tally.open("ab", buffering=0), Outputs.reached
    Outputs.reached = lambda *args, **kwargs: (file.write(b"."), reached(*args, **kwargs))
    run_cli(*arguments)


def _steps_a_second(jobs: dict[str, Job], folder: Path, server: _SlowServer) -> dict[str, float]:
    before = {name: (folder / name).stat().st_size for name in jobs}
    seconds = dict.fromkeys(jobs, 0.0)
    for _ in range(_TURNS_IN_A_BLOCK):
        for name, job in jobs.items():
            server.is_its_turn, started = name == "bucket", time.perf_counter()
            os.kill(job.pids[0], signal.SIGCONT)
            time.sleep(_SECONDS_IN_A_TURN)
            os.kill(job.pids[0], signal.SIGSTOP)
            seconds[name] += time.perf_counter() - started
    return {name: ((folder / name).stat().st_size - before[name]) / seconds[name] for name in jobs}


def run(inputs: Inputs) -> None:
    folder, cores = inputs.new_folder(), os.sched_getaffinity(0)
    places = {"bucket": "s3://bucket/run", "disk": folder / "a", "second disk": folder / "b"}
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(
            0, cores - {max(cores)} or cores
        )  # The server keeps off the jobs' core.
        server, jobs = stack.enter_context(_SlowServer(folder / "server")), {}
        for name, run_dir in places.items():
            (tally := folder / name).touch()
            own = [f"run_dir={run_dir}", f"data.train={inputs.small.shards}", *_SETTINGS]
            command = [tally, max(cores), "train", "cifar10/quick", *own]
            job = Job(*command, target=_counting_steps, env=server.environment)
            jobs[name] = stack.enter_context(job)
            wait_until(lambda tally=tally: tally.stat().st_size >= 10)
            os.kill(job.pids[0], signal.SIGSTOP)
        blocks = [_steps_a_second(jobs, folder, server) for _ in range(_BLOCKS)]
        saves = sum(
            request.startswith("PUT") and request.endswith("checksums.json")
            for request in server.requests
        )
    print(f"disk: {mean(block['disk'] for block in blocks):.1f} steps/s; {saves} checkpoints sent")
    for name in ("second disk", "bucket"):
        ratios = [block[name] / block["disk"] for block in blocks]
        outcome = f"; target 0.97: {verdict(mean(ratios) >= 0.97)}" if name == "bucket" else ""
        error = stdev(ratios) / len(ratios) ** 0.5
        print(f"=> {name} / disk = {mean(ratios):.3f} ± {error:.3f}{outcome}")
