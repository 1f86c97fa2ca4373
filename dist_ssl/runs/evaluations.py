"""The scores that `eval` leaves in a run folder: one file for each step and way of scoring."""

import fnmatch
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.config.schema import Data
from dist_ssl.console import say
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import digest_of
from dist_ssl.runs.folder import run_of
from dist_ssl.runs.status import read_status
from dist_ssl.storage.store import Store

FOLDER, FORMAT, VERSION = "evaluations", "dist-ssl-evaluation", 1


def save_scores(
    checkpoint: Path | str,
    settings: dict[str, Any],
    scores: dict[str, Any],
    data: Data | None = None,
) -> None:
    """In the checkpoint's run, unless that may still be training. `settings` has dotted keys."""
    if not (store := run_of(checkpoint, data)):
        return
    record = {"format": FORMAT, "version": VERSION, "time": time.time()}
    record |= {"settings": settings, "scores": scores}
    name = f"{FOLDER}/step-{scores['step']:08d}-{digest_of(settings)[:8]}.json"
    try:
        if read_status(store).get("state") in ("finished", "paused"):
            store.put(name, json.dumps(record, indent=1) + "\n")
    except (OSError, Failure) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        say(f"The scores are not kept in {store}: {cause}.")


def read_scores(store: Store) -> list[dict[str, Any]]:
    """The `settings` and `scores` of each, from the oldest to the newest."""
    records = []
    for name in [f"{FOLDER}/{name}" for name in fnmatch.filter(store.list(FOLDER), "step-*.json")]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (record := json.loads(store.get(name) or ""))["format"] != FORMAT:
                continue
            if record["version"] > VERSION:
                newer = store.place(name)
                raise UserError(f"{newer} was written by a newer dist-ssl. Upgrade to use it.")
            records.append((record["time"], {key: record[key] for key in ("settings", "scores")}))
    return [record for _, record in sorted(records, key=lambda timed: timed[0])]
