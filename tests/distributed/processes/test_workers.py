import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from dist_ssl.distributed.processes.workers import Workers
from dist_ssl.errors import Failure, UserError


def test_large_tasks_and_results_and_a_map_within_a_map():
    tasks = [bytes([number]) * 2**22 for number in range(6)]
    with Workers(lambda task: task + b"!", 2) as workers:
        for task, result in zip(tasks, workers.map(tasks), strict=True):
            assert result == task + b"!"
            assert list(workers.map([b"a"])) == [b"a!"]


def test_workers_sit_out_signals_and_their_death_is_reported():
    before = set(psutil.Process().children())
    with Workers(lambda _: os.getpid(), 1) as workers:
        (child,) = set(psutil.Process().children()) - before
        for _ in ("while it starts", "while it works"):
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
                child.send_signal(number)
            assert list(workers.map([0])) == [child.pid]
        child.kill()
        with pytest.raises(Failure, match="loader process died"):
            list(workers.map([0]))


def test_work_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"lock.*data\.workers=0"):
        Workers(lambda _: lock.locked(), 1)

    class Unopenable:
        def __reduce__(self):
            return int, ("no number",)

    with Workers(Unopenable(), 1) as workers, pytest.raises(UserError, match="no number"):
        list(workers.map([0]))


def test_arrays_are_shared_and_not_copied(tmp_path):
    np.save(tmp_path / "file.npy", np.arange(24).reshape(4, 6))
    mapped = np.load(tmp_path / "file.npy", mmap_mode="r")[:0:-1, ::2]
    large = np.ones((64, 2**10, 2**10), np.uint8).transpose(1, 2, 0)

    def work(_):
        total, large[0, 0, 0] = int(large.sum()), 0
        memory = psutil.Process().memory_maps()
        return (
            total,
            mapped.tolist(),
            [mapping.path for mapping in memory],
            sum(mapping.anonymous for mapping in memory),
        )

    with Workers(work, 2) as workers:
        for total, values, files, own_bytes in workers.map(range(2)):
            assert total == large.size and own_bytes < large.size
            assert values == mapped.tolist() and str(tmp_path / "file.npy") in files


SCRIPT = """
import os, signal, threading, psutil
from dist_ssl.distributed.processes.workers import Workers

print("once", flush=True)

class Doubler:
    def __call__(self, number):
        return 2 * number

with Workers(Doubler(), 2) as workers:
    assert list(workers.map(range(3))) == [0, 2, 4]
assert not psutil.Process().children() and threading.active_count() == 1
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])

orphans = Workers(Doubler(), 1)
list(orphans.map([0]))
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_script_with_no_guard_runs_once_and_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # Its output ends only when the workers, which share it, have gone too.
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, "once\n", "")
