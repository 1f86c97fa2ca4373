"""What `dist-ssl compare` knows of each run. It only reads, so runs may be training."""

import os
from collections.abc import Iterable
from itertools import compress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dist_ssl.config.trees import dotted
from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_tree
from dist_ssl.runs import folder
from dist_ssl.runs.best import find_best
from dist_ssl.runs.evaluations import read_scores
from dist_ssl.runs.metrics import is_training_row, read_rows
from dist_ssl.runs.reporting.curves import Curves
from dist_ssl.runs.reporting.summary import true_status
from dist_ssl.runs.scores import comparable, main_kind
from dist_ssl.runs.status import STATUS, read_status
from dist_ssl.storage.opening import open_store
from dist_ssl.storage.store import Store, at_once

# These change neither what is learnt nor how it is scored.
_UNSHOWN = (
    *("run_dir", "checkpoint.", "log.", "wandb.", "train.timeout", "train.compile"),
    *("data.workers", "data.cache_", "data.retries", "data.stall_seconds"),
    *("eval.every_epochs", "eval.batch_size", "eval.part_size"),
)


class Comparison(NamedTuple):
    # As `compare --json` prints them.
    rows: list[dict[str, Any]]
    curves: dict[str, Curves]


def compare_runs(places: Iterable[Path | str]) -> Comparison:
    """Text is a bucket's URL."""
    runs: dict[str, Store] = {}
    for store in map(open_store, places):
        candidates = [store.under(name) for name in store.folders_with(STATUS)]
        if not (found := list(compress(candidates, at_once(read_status, candidates)))):
            problem = "holds no run folder" + ("" if store.list() else ", or does not exist")
            raise UserError(f"{store} {problem}. Give run folders, or folders that hold them.")
        for run in found:
            runs.setdefault(os.path.realpath(run.location), run)
    curves = {run.location: Curves() for run in runs.values()}
    rows = at_once(lambda run: _describe(run, curves[run.location]), runs.values())
    _keep_what_differs([row["settings"] for row in rows])
    return Comparison(rows, curves)


def _describe(run_dir: Store, curves: Curves) -> dict[str, Any]:
    """Reads the rows once, and adds them to `curves`."""
    status, settings = true_status(run_dir), _settings(run_dir)
    batch_size = status.get("batch_size") or settings.get("train.batch_size", 0)
    _, best = find_best(run_dir)
    scored, seconds, step, rank = [], 0.0, None, None
    for row in read_rows(run_dir):
        curves.add(row)
        rank = row.get("effective_rank", rank)
        if kind := main_kind(row):
            scored.append({key: row.get(key) for key in ("step", kind.key, kind.error_key)})
        if step is None:
            # A branch has only its own rows. Its first is of an evaluation, if it makes any.
            every = settings.get("log.every_steps", 1)
            step = (row["step"] - 1) // every * every if is_training_row(row) else row["step"]
        if row.get("images_per_s"):
            seconds += (row["step"] - step) * batch_size / row["images_per_s"]
            step = row["step"]
    kept, since = ([best.row()], best.scored_since) if best else ([], 0)
    kind, candidates = comparable(kept + scored, since)
    scored = comparable(scored, since)[1]
    last_step = status["step"]
    evaluations = [kept for kept in read_scores(run_dir) if kept["scores"]["step"] == last_step]
    if evaluations:
        own = evaluations[-1]["settings"].items()
        settings |= {f"{key} (eval)": value for key, value in own if value != settings.get(key)}
    return {
        "run": run_dir.location,
        **{key: status[key] for key in ("state", "step", "total_steps")},
        "seconds": round(seconds, 3),
        "start": scored[0] if scored else None,
        "best": kind and max(candidates, key=itemgetter(kind.key)),
        "end": scored[-1] if scored else None,
        "effective_rank": rank,
        "eval": evaluations[-1]["scores"] if evaluations else None,
        "settings": {key: settings[key] for key in settings if not key.startswith(_UNSHOWN)},
    }


def _settings(run_dir: Store) -> dict[str, Any]:
    """Empty for a run that ended before it wrote them. Version 1 saved some credentials."""
    try:
        tree = yaml.safe_load(run_dir.get(folder.CONFIG) or "{}")
    except yaml.YAMLError:
        tree = None
    if not isinstance(tree, dict):
        say(f"{run_dir.place(folder.CONFIG)} is damaged, so that run's settings are left out.")
        return {}
    return dotted(redact_tree(tree))


def _keep_what_differs(of_runs: list[dict[str, Any]]) -> None:
    """A setting that only some runs have, such as one method's own, is compared among those."""
    for key in {key for settings in of_runs for key in settings}:
        first, *others = (settings[key] for settings in of_runs if key in settings)
        is_own_choice = key.endswith("(eval)") and len(others) + 1 < len(of_runs)
        if all(other == first for other in others) and not is_own_choice:
            for settings in of_runs:
                settings.pop(key, None)
