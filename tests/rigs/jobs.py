"""Jobs of real rank processes.

They are forked from a server that has imported torch already, so a launch takes a moment instead
of ten seconds. Where a GPU is visible, they start afresh.
`Torchrun` is for the tests of the launcher itself.
"""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

ROOT = Path(__file__).parents[2]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.rigs.preload"])
_A_NODE_EACH = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
_A_NODE_EACH |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shell(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def _rank(target, args, environment, cwd, logs):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{logs}/{name}", os.O_WRONLY | os.O_APPEND), descriptor)
    target(*args)


def _start(target, args, environment, cwd, logs):
    import torch

    arguments = {"target": _rank, "args": (target, args, environment, cwd, logs)}
    if not torch.cuda.device_count():
        process = _FORKS.Process(**arguments)
        process.start()
        return process
    # Some of torch's imports start CUDA, which then works in no fork and rereads no environment.
    process = multiprocessing.get_context("spawn").Process(**arguments)
    with patch.dict(os.environ, environment):
        process.start()
    return process


def run_cli(*arguments):
    from dist_ssl.cli import main

    sys.argv = ["dist-ssl", *map(str, arguments)]
    main()


class Job:
    """Runs `target(*args)`, by default the command line, on each rank.

    With `as_nodes`, each rank passes for a machine of its own. Then NCCL lets them share one GPU.
    """

    patience = 180

    def __init__(self, *args, ranks=1, target=run_cli, env=None, cwd=None, as_nodes=False):
        self._logs = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self._logs.name, name).touch()
        shared = {**os.environ, **(env or {}), "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        self.processes = []
        for rank in range(ranks):
            place = {**_A_NODE_EACH, "NCCL_HOSTID": rank} if as_nodes else {"LOCAL_RANK": rank}
            own = {k: str(v) for k, v in {**shared, "RANK": rank, **place}.items()}
            folder = cwd[rank] if isinstance(cwd, list) else cwd or os.getcwd()
            self.processes.append(_start(target, args, own, folder, self._logs.name))
        self.pids = [process.pid for process in self.processes]

    @property
    def stdout(self):
        return Path(self._logs.name, "out").read_text()

    @property
    def stderr(self):
        return Path(self._logs.name, "err").read_text()

    @property
    def last_words(self):
        return self.stderr[-4000:]

    def wait(self, seconds=None):
        """Return the ranks' exit statuses."""
        try:
            wait_until(
                lambda: not any(process.is_alive() for process in self.processes),
                seconds or self.patience,
            )
        except AssertionError:
            raise AssertionError(f"the job hangs:\n{self.stderr}") from None
        finally:
            self.kill()
        return [process.exitcode for process in self.processes]

    def succeeds(self):
        assert set(self.wait()) == {0}, self.stderr
        return self

    def fails(self, status=2):
        """Return the one message."""
        assert set(self.wait()) == {status}, self.stderr
        assert "Traceback" not in self.stderr and self.stderr.count("Error: ") == 1, self.stderr
        return self.stderr.partition("Error: ")[2]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _call(function, args, folder):
    from dist_ssl.distributed.world import joining

    with joining(60) as world:
        Path(folder, str(world.rank)).write_bytes(pickle.dumps(function(world, *args)))
    os._exit(0)


def on_ranks(ranks, function, *args, **options):
    """Each rank's result of `function(world, *args)`."""
    with tempfile.TemporaryDirectory() as folder:
        Job(function, args, folder, ranks=ranks, target=_call, **options).succeeds()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


class Torchrun:
    """The shipped launch script. Leaving the block kills whatever it has started."""

    def __init__(self, *arguments, ranks, env=None, prefix=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = {**os.environ, "PYTHON": sys.executable, "NPROC_PER_NODE": str(ranks)}
        self.process = subprocess.Popen(
            [*prefix, "bash", ROOT / "launch/torchrun.sh", *map(str, arguments)],
            env=environment | (env or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def launcher(self):
        """torchrun itself. It need not be the first child, since process numbers wrap round."""
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                if "torch.distributed.run" in process.cmdline():
                    return process
        raise AssertionError(self.output)

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def all_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(is_alive, processes))


def status(run_dir):
    with suppress(FileNotFoundError):
        return json.loads(Path(run_dir, "status.json").read_text())
    return {}


def rows(run_dir, having="loss"):
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if having in row]


def column(run_dir, name):
    return [row[name] for row in rows(run_dir, name)]


def wait_for_step(run_dir, step):
    wait_until(lambda: max(column(run_dir, "step"), default=0) >= step)
