"""The program that holds W&B's client for one launch. `tracker.py` starts it.

The client takes over its process: it starts a service, sets variables, hooks `sys.exit` and
notebooks, and records the command line and the environment. Here, none of that reaches training.

Lines of JSON come in on stdin: the launch, then calls. Events go out on stdout.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS_AFTER_TRAINING_DIED = 5
_KILLED = 255  # The exit code that W&B shows as "killed".


def is_logged_in() -> bool:
    """Asks the client, which knows every place for a key. No prompt, and no connection."""
    import wandb
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib import wbauth

    # wandb.login would do, but it rewrites the user's settings file.
    with suppress(wandb.Error):
        host = wandb_setup.singleton().settings.base_url
        return bool(
            wbauth.authenticate_session(
                host=host, source="dist-ssl", prompt=False, update_session=False
            )
        )
    return False


def apply(run: Any, call: list[Any]) -> None:
    import wandb

    from dist_ssl.runs.reporting.pictures import lines_of

    match call:
        case ["config", config]:
            run.config.update(config, allow_val_change=True)
            # Our step goes as a metric: W&B drops rows whose own step is below the last.
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
        case ["row", row]:
            run.log(row)
        case ["picture", name, path, step]:
            lines = lines_of(Path(path).read_bytes()) if name == "captions" else []
            run.log({"step": step, name: wandb.Image(path, caption="\n".join(lines) or None)})
        case ["alert", title, text]:
            run.alert(title, text, level="WARN")
        case ["backbone", path]:
            run.log_artifact(path, f"backbone-{run.id}", type="model")


def _tell(event: str, text: str = "") -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps([event, text]).encode() + b"\n")


class _Client:
    def __init__(self, launch: dict[str, Any]) -> None:
        self.launch = launch
        self.stop_was_pressed = threading.Event()

    def connect(self) -> Any:
        """None if W&B is switched off."""
        import wandb

        asked = self.launch["wandb"]["mode"]
        # The client's own mode comes from WANDB_MODE, `wandb offline` or `wandb disabled`.
        mode = wandb.setup().settings.mode if asked == "auto" else asked
        if mode == "disabled":
            return None
        if mode not in ("offline", "dryrun"):
            try:
                if is_logged_in():
                    run = self._init("online")
                    _tell("online", str(Path(run.dir).parent))
                    _tell("say", f"W&B: {run.url}")
                    return run
                _tell("say", "W&B: not logged in (no WANDB_API_KEY).")
            except Exception as error:
                _tell("say", f"W&B: could not connect ({error}).")
                # Its service would go on trying, and hold the run's id.
                wandb.teardown()
        run = self._init("offline")
        _tell("offline", str(Path(run.dir).parent))
        return run

    def serve(self, run: Any) -> None:
        for line in sys.stdin:
            try:
                call = json.loads(line)
                if call[0] == "finish":
                    return self._finish(run, call[1])
                apply(run, call)
            except Exception as error:
                _tell("fault", str(error))
        signal.alarm(_SECONDS_AFTER_TRAINING_DIED)
        return self._finish(run, "failed")

    def _finish(self, run: Any, state: str) -> None:
        exit_code = 1 if state in ("failed", "interrupted") else 0
        # A sweep would run a pre-empted trial again, though its own agent may have stopped it.
        if state == "interrupted" and (self.stop_was_pressed.is_set() or run.sweep_id):
            exit_code = _KILLED
        elif state == "interrupted":
            run.mark_preempting()
        run.finish(exit_code=exit_code)

    def _stop(self) -> None:
        self.stop_was_pressed.set()
        _tell("stop")

    def _init(self, mode: Any) -> Any:
        import wandb

        launch, ours = self.launch, self.launch["wandb"]
        # Where our config is silent, the client's variables and settings files decide.
        theirs = wandb.setup().settings
        return wandb.init(
            mode=mode,
            dir=launch["run_dir"],
            id=launch["run_id"],
            project=ours["project"] or theirs.project or "dist-ssl",
            entity=ours["entity"],
            name=ours["name"] or theirs.run_name or Path(launch["run_dir"]).name,
            group=ours["group"],
            tags=ours["tags"] or None,
            # Offline too, or `wandb sync` lets each launch overwrite the one before.
            resume="allow",
            settings=wandb.Settings(
                # Console capture and code upload could carry file names and tokens.
                console="off",
                save_code=False,
                disable_git=True,
                silent=True,
                init_timeout=launch["seconds_to_connect"],
                program=sys.argv[0],
                x_stats_pid=os.getppid(),
                stop_fn=self._stop,
            ),
        )


def main() -> None:
    # Slurm signals every process of a job. This one ends after the last row.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    launch = json.loads(sys.stdin.readline())
    sys.argv[:] = launch["arguments"]
    client = _Client(launch)
    try:
        if run := client.connect():
            client.serve(run)
    except Exception as error:
        _tell("fault", str(error))


if __name__ == "__main__":
    main()
