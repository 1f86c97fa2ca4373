"""W&B, on a thread of its own, so that nothing it does can slow or stop training."""

import netrc
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.redaction import redact
from dist_ssl.runs.metrics import Row

Mode = Literal["online", "offline", "disabled"]
_SECONDS_TO_CONNECT = 20
_MOST_WAITING_CALLS = 100_000


def is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    host = urlsplit(wandb.setup().settings.base_url).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
    return False


def _asked_mode(config: Config) -> str:
    return (
        os.environ.get("WANDB_MODE", "auto") if config.wandb.mode == "auto" else config.wandb.mode
    )


class Tracker:
    """One W&B run for all launches, by `run_id`. Every call returns at once."""

    def __init__(self, config: Config, run_dir: Path, run_id: str) -> None:
        self.config, self.run_dir, self.run_id = config, run_dir, run_id
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if _asked_mode(config) != "disabled":
            self._thread.start()

    def log(self, row: Row) -> None:
        # Our step goes as a metric: W&B drops rows whose own step is below the last.
        values = {key: value for key, value in row.items() if key != "keys"}
        self._put(lambda run: run.log(values))

    def log_picture(self, name: str, path: Path, step: int) -> None:
        def send(run: Any) -> None:
            import wandb

            run.log({"step": step, name: wandb.Image(str(path))})

        if self.config.wandb.images:
            self._put(send)

    def alert(self, title: str, text: str) -> None:
        self._put(lambda run: run.alert(title, text, level="WARN"))

    def log_backbone(self, path: Path) -> None:
        if self.config.wandb.artifact:
            self._put(lambda run: run.log_artifact(str(path), f"backbone-{run.id}", type="model"))

    def finish(self, *, failed: bool, seconds: float) -> None:
        """Wait at most `seconds` for what is unsent."""
        if not self._thread.is_alive():
            return
        self._put(lambda run: run.finish(exit_code=int(failed)))
        self._calls.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            say(f"W&B has not taken everything. Send the rest with: {self._sync_command()}")

    def _sync_command(self) -> str:
        return f"wandb sync {self.run_dir}/wandb/*run-*"

    def _put(self, call: Callable[[Any], object]) -> None:
        if self._thread.is_alive() and self._calls.qsize() < _MOST_WAITING_CALLS:
            self._calls.put(call)

    def _serve(self) -> None:
        try:
            run = self._connect()
        except Exception as error:
            say(f"W&B could not start ({error}). Training goes on without it.")
            return
        complained = False
        while (call := self._calls.get()) is not None:
            try:
                call(run)
            except Exception as error:
                if not complained:
                    say(f"W&B failed ({error}). Training goes on, and metrics.jsonl is whole.")
                complained = True
        with suppress(Exception):
            sys.modules["wandb"].teardown()

    def _connect(self) -> Any:
        sys.argv[:] = map(redact, sys.argv)  # W&B records the command line.
        if _asked_mode(self.config) not in ("offline", "dryrun"):
            try:
                if is_logged_in():
                    run = self._init("online")
                    say(f"W&B: {run.url}")
                    return run
                say("W&B: not logged in (no WANDB_API_KEY).")
            except Exception as error:
                say(f"W&B: could not connect ({error}).")
                # Its service would go on trying, and hold the run's id.
                sys.modules["wandb"].teardown()
        run = self._init("offline")
        say(f"W&B: logging offline. To upload later: {self._sync_command()}")
        return run

    def _init(self, mode: Mode) -> Any:
        import wandb

        ours = self.config.wandb
        identity: dict[str, Any] = {}
        # In a sweep, the agent has chosen these.
        if not os.environ.get("WANDB_SWEEP_ID"):
            identity = {"id": self.run_id, "project": ours.project, "entity": ours.entity}
        run = wandb.init(
            mode=mode,
            dir=self.run_dir,
            name=ours.name or self.run_dir.name,
            group=ours.group,
            tags=ours.tags or None,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(
                # Console capture and code upload could carry file names and tokens.
                console="off",
                save_code=False,
                disable_git=True,
                silent=True,
                init_timeout=_SECONDS_TO_CONNECT,
            ),
            **identity,
        )
        run.config.update(self.config.saved(), allow_val_change=True)
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run
