"""The scores that `eval` leaves in a run folder: one file for each step and way of scoring."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints
from dist_ssl.runs.status import read_status
from dist_ssl.runs.store import Store

FOLDER, FORMAT, VERSION = "evaluations", "dist-ssl-evaluation", 1


def leave_scores(checkpoint: Path, settings: dict[str, Any], scores: dict[str, Any]) -> None:
    """In the checkpoint's run, unless that may still be training. `settings` has dotted keys."""
    run_dir = checkpoint.parent.parent
    is_at_rest = read_status(run_dir).get("state") in ("finished", "paused")
    if not (is_at_rest and checkpoint in checkpoints.saved(run_dir).values()):
        return
    record = {"format": FORMAT, "version": VERSION, "time": time.time()}
    record |= {"settings": settings, "scores": scores}
    name = f"{FOLDER}/step-{scores['step']:08d}-{digest_of(settings)[:8]}.json"
    try:
        Store(run_dir).put(name, json.dumps(record, indent=1) + "\n")
    except OSError as error:
        say(f"The scores are not kept in {run_dir}: {error.strerror}.")


def read_scores(run_dir: Path) -> list[dict[str, Any]]:
    """The `settings` and `scores` of each, from the oldest to the newest."""
    records = []
    for path in (run_dir / FOLDER).glob("step-*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (record := json.loads(path.read_bytes()))["format"] != FORMAT:
                continue
            if record["version"] > VERSION:
                raise UserError(f"{path} was written by a newer dist-ssl. Upgrade to use it.")
            records.append((record["time"], {it: record[it] for it in ("settings", "scores")}))
    return [record for _, record in sorted(records, key=lambda it: it[0])]
