"""What `dist-ssl status` shows."""

import math
import time
from typing import Any

from dist_ssl.console import duration
from dist_ssl.errors import UserError
from dist_ssl.runs import checkpoints
from dist_ssl.runs.metrics import is_training_row, read_rows
from dist_ssl.runs.reporting.reporter import summarise
from dist_ssl.runs.status import is_live, read_status
from dist_ssl.storage.store import Store

# A step that takes longer than this is worth a word.
_SECONDS_OF_A_LONG_STEP = 60


def true_status(run_dir: Store) -> dict[str, Any]:
    """`state` is `died` for a run that claims to be running and is not."""
    status = read_status(run_dir)
    if not status:
        raise UserError(f"{run_dir} is not a run folder: it has no status.json of dist-ssl.")
    if status["state"] == "running" and not is_live(run_dir, status):
        # It may have ended in good order between the two looks.
        status = read_status(run_dir)
        status["state"] = "died" if status["state"] == "running" else status["state"]
    return status


def gather_status(run_dir: Store) -> dict[str, Any]:
    status = true_status(run_dir)
    latest = {
        ("training" if is_training_row(row) else "evaluation"): row for row in read_rows(run_dir)
    }
    latest.get("training", {}).pop("keys", None)
    if status["state"] == "running":  # In a bucket, the rows may be the newer.
        status["step"] = max(status["step"], latest.get("training", status)["step"])
    return {**status, **latest, "checkpoint_step": max(checkpoints.saved(run_dir), default=None)}


def describe_status(status: dict[str, Any]) -> str:
    step, total, saved = status["step"], status["total_steps"], status["checkpoint_step"]
    lines = {"state": status["state"]}
    if status["state"] == "died":
        silence = duration(max(0, time.time() - status["updated"]))
        lines["state"] += f" without a word {silence} ago; the same command resumes it"
    lines["progress"] = f"step {step:,} of {total:,} ({step / total:.0%})" if total else "starting"
    if status["state"] == "running":
        if (wait := status["updated"] - status.get("stepped", math.inf)) > _SECONDS_OF_A_LONG_STEP:
            lines["progress"] += f"; no step for {duration(wait)}"
        lines |= {name: status[name] for name in ("work", "upload") if status.get(name)}
    lines["ranks"] = f"{status['world_size']}, the first on {status['host']}"
    if status.get("steps_per_s") and step < total:
        lines["time left"] = duration((total - step) / status["steps_per_s"])
    for kind in ("training", "evaluation"):
        if kind in status:
            lines[kind] = f"step {status[kind]['step']:,}: {summarise(status[kind])}"
    lines["checkpoint"] = "none yet" if saved is None else f"step {saved:,}"
    if status["error"]:
        lines["error"] = status["error"]
    return "\n".join(f"{name:<11} {value}" for name, value in lines.items())
