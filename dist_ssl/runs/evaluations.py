"""The scores that `eval` leaves in a run folder: one file for each step and way of scoring."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.console import say
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints
from dist_ssl.runs.status import STATUS, parse_status
from dist_ssl.runs.store import Store
from dist_ssl.storage.bucket_folder import BucketFolder, Copy

FOLDER, FORMAT, VERSION = "evaluations", "dist-ssl-evaluation", 1


def leave_scores(checkpoint: Path, settings: dict[str, Any], scores: dict[str, Any]) -> None:
    """In the checkpoint's run, unless that may still be training. `settings` has dotted keys."""
    run_dir = checkpoint.parent.parent
    if checkpoint.parent.name != checkpoints.FOLDER or not checkpoint.name.startswith("step-"):
        return
    store = BucketFolder(f"{run_dir}") if isinstance(run_dir, Copy) else Store(run_dir)
    record = {"format": FORMAT, "version": VERSION, "time": time.time()}
    record |= {"settings": settings, "scores": scores}
    name = f"{FOLDER}/step-{scores['step']:08d}-{digest_of(settings)[:8]}.json"
    try:
        if parse_status(store.get(STATUS), run_dir).get("state") in ("finished", "paused"):
            store.put(name, json.dumps(record, indent=1) + "\n")
    except (OSError, Failure) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        say(f"The scores are not kept in {run_dir}: {cause}.")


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
