"""W&B, in a process of its own, so that nothing it does can slow, stop or outlast training."""

import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.console import printable, say
from dist_ssl.redaction import redact_arguments
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.reporting import wandb_client

_SECONDS_TO_CONNECT = 20
_SECONDS_TO_DIE = 3
_MOST_WAITING_CALLS = 100_000
# The client records every SLURM_* variable that it sees, and SLURM_JWT is a credential.
_SLURM_VARIABLES_TO_SEND = {
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_PARTITION",
    "SLURM_RESTART_COUNT",
}


def choose_run_id(earlier: str | None) -> str:
    """A run keeps the W&B id of its earlier launches, unless a sweep's agent has chosen one."""
    given = os.environ.get("WANDB_RUN_ID")
    if given and os.environ.get("WANDB_SWEEP_ID"):
        return given
    return earlier or given or uuid.uuid4().hex[:12]


def _client_environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _SLURM_VARIABLES_TO_SEND or not name.startswith("SLURM_")
    }
    kept.pop("WANDB_SERVICE", None)  # It would be that of the caller's own run.
    return kept | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


class Tracker:
    """One W&B run for all launches, by `run_id`. Every call but `finish` returns at once."""

    def __init__(self, config: Config, run_dir: Path, run_id: str) -> None:
        self.config, self.run_dir, self.run_id = config, run_dir.absolute(), run_id
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._client: subprocess.Popen[str] | None = None
        self._launch_folder: str | None = None
        self._finishing = self._complained = False

    def start(self) -> None:
        if self.config.wandb.mode == "disabled":
            return
        saved = self.config.saved()
        callers_run = getattr(sys.modules.get("wandb"), "run", None)
        # As in a sweep of a Python function. Two clients must not write to one run.
        if callers_run and callers_run.id == self.run_id:
            self._in_background(lambda: self._log_to(callers_run))
        else:
            self._start_client(saved["wandb"])
        self._put("config", saved)

    def log(self, row: Row) -> None:
        self._put("row", {key: row[key] for key in row if key not in ("keys", "confusion")})

    def log_picture(self, name: str, path: Path, step: int) -> None:
        if self.config.wandb.images:
            self._put("picture", name, str(path.absolute()), step)

    def alert(self, title: str, text: str) -> None:
        self._put("alert", printable(title), printable(text))

    def log_backbone(self, path: Path) -> None:
        self._put("backbone", str(path.absolute()))

    def finish(self, state: str, seconds: float) -> None:
        """Wait at most `seconds` for what is unsent, and leave no thread or process."""
        if self._finishing or not self._threads:
            return
        self._finishing = True
        self._calls.put(json.dumps(["finish", state]))
        self._calls.put(None)
        try:
            self._threads[-1].join(seconds)
        finally:
            if self._client and self._client.poll() is None:
                self._client.kill()  # Its service follows.
                self._say_what_is_left()
            for thread in self._threads:
                thread.join(_SECONDS_TO_DIE)

    def _start_client(self, settings: dict[str, Any]) -> None:
        launch = {
            "wandb": settings,
            "run_dir": str(self.run_dir),
            "run_id": self.run_id,
            "arguments": redact_arguments(sys.argv) or [""],
            "seconds_to_connect": _SECONDS_TO_CONNECT,
        }
        self._calls.put(json.dumps(launch))
        self._client = client = subprocess.Popen(
            [sys.executable, "-P", "-m", wandb_client.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            env=_client_environment(),
            start_new_session=True,  # Out of reach of Ctrl-C, and with no terminal to prompt on.
        )
        self._in_background(lambda: self._write_to(client.stdin))
        self._in_background(lambda: self._listen_to(client))

    def _in_background(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, daemon=True))
        self._threads[-1].start()

    def _put(self, *call: Any) -> None:
        is_taken = self._threads and self._threads[0].is_alive()
        if is_taken and self._calls.qsize() < _MOST_WAITING_CALLS:
            self._calls.put(json.dumps(call))

    def _write_to(self, pipe: Any) -> None:
        with suppress(OSError), pipe:
            for line in iter(self._calls.get, None):
                print(line, file=pipe, flush=True)

    def _log_to(self, callers_run: Any) -> None:
        for line in iter(self._calls.get, None):
            try:
                wandb_client.apply(callers_run, json.loads(line))
            except Exception as error:
                self._complain(str(error))

    def _listen_to(self, client: "subprocess.Popen[str]") -> None:
        assert client.stdout
        # The client's service shares this pipe, so its end means that both have gone.
        with client.stdout as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # Not one of our events.
                    self._hear(*json.loads(line))
        if client.wait() and not self._finishing:
            self._complain(f"its client ended with status {client.returncode}")

    def _hear(self, event: str, text: str) -> None:
        if event in ("online", "offline"):
            self._launch_folder = text
        if event == "offline" and is_url(url := self.config.run_dir or ""):
            say(
                f"W&B: logging offline. To upload later, copy {url}/wandb to a disk, and "
                "run: wandb sync wandb/offline-run-*"
            )
        elif event == "offline":
            launches = f"{shlex.quote(str(self.run_dir))}/wandb/offline-run-*"
            say(f"W&B: logging offline. To upload later: wandb sync {launches}")
        elif event == "say":
            say(text)
        elif event == "fault":
            self._complain(text)
        elif event == "stop" and not self._finishing:
            say("W&B asks this run to stop.")
            os.kill(os.getpid(), signal.SIGINT)

    def _complain(self, cause: str) -> None:
        if not self._complained:
            say(f"W&B failed ({cause}). Training goes on, and metrics.jsonl is whole.")
        self._complained = True

    def _say_what_is_left(self) -> None:
        if self._launch_folder:
            command = f"wandb sync --include-online {shlex.quote(self._launch_folder)}"
            say(f"W&B has not taken everything. Send the rest with: {command}")
        else:
            say("W&B had not started when this launch ended. Its rows are in metrics.jsonl.")
