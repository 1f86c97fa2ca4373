"""What `dist-ssl compare` knows of each run. It only reads, so runs may be training."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dist_ssl.config.trees import dotted
from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_tree
from dist_ssl.reporting.curves import Curves
from dist_ssl.reporting.summary import true_status
from dist_ssl.reporting.verdict import find_best
from dist_ssl.runs import folder
from dist_ssl.runs.evaluations import read_scores
from dist_ssl.runs.fetching import records_on_disk
from dist_ssl.runs.metrics import read_rows
from dist_ssl.runs.status import STATUS, read_status
from dist_ssl.runs.store import Store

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
    comparison, seen = Comparison([], {}), set()
    for place in places:
        with records_on_disk(place, of_all_below=True) as path:
            if not (found := list(_runs_under(path))):
                is_there = path.exists() or isinstance(place, str)
                problem = "holds no run folder" if is_there else "does not exist"
                raise UserError(f"{path} {problem}. Give run folders, or folders that hold them.")
            for run_dir in found:
                if (real := f"{run_dir.resolve()}") not in seen:
                    seen.add(real)
                    comparison.curves[f"{run_dir}"] = curves = Curves()
                    comparison.rows.append(_describe(run_dir, curves))
    _keep_what_differs([row["settings"] for row in comparison.rows])
    return comparison


def _runs_under(path: Path) -> Iterator[Path]:
    """A link to a run counts. Other links are not followed, as they may lead into the data."""
    for top, folders, files in os.walk(path):
        if STATUS in files and read_status(Path(top)):
            yield type(path)(top)
        folders.sort()
        links = (Path(top, it) for it in folders if os.path.islink(Path(top, it)))
        yield from filter(read_status, links)


def _describe(run_dir: Path, curves: Curves) -> dict[str, Any]:
    """Reads the rows once, and adds them to `curves`."""
    status, settings = true_status(run_dir), _settings(run_dir)
    batch_size = status.get("batch_size") or settings.get("train.batch_size", 0)
    _, best = find_best(run_dir)
    scored, seconds, step, rank = [], 0.0, None, None
    for row in read_rows(run_dir):
        curves.add(row)
        rank = row.get("effective_rank", rank)
        if row.get("knn_top1") is not None and row["step"] >= (best.scored_since if best else 0):
            scored.append({it: row.get(it) for it in ("step", "knn_top1", "knn_error")})
        if step is None:
            # A branch has only its own rows. Its first is of an evaluation, if it makes any.
            every = settings.get("log.every_steps", 1)
            step = (row["step"] - 1) // every * every if "loss" in row else row["step"]
        if row.get("images_per_s"):
            seconds += (row["step"] - step) * batch_size / row["images_per_s"]
            step = row["step"]
    kept = [{it: getattr(best, it) for it in ("step", "knn_top1", "knn_error")}] if best else []
    evaluations = [it for it in read_scores(run_dir) if it["scores"]["step"] == status["step"]]
    if evaluations:
        own = evaluations[-1]["settings"].items()
        settings |= {f"{key} (eval)": it for key, it in own if it != settings.get(key)}
    return {
        "run": f"{run_dir}",
        **{key: status[key] for key in ("state", "step", "total_steps")},
        "seconds": round(seconds, 3),
        "start": scored[0] if scored else None,
        "best": max(kept + scored, key=lambda it: it["knn_top1"], default=None),
        "end": scored[-1] if scored else None,
        "effective_rank": rank,
        "eval": evaluations[-1]["scores"] if evaluations else None,
        "settings": {key: it for key, it in settings.items() if not key.startswith(_UNSHOWN)},
    }


def _settings(run_dir: Path) -> dict[str, Any]:
    """Empty for a run that ended before it wrote them. Version 1 saved some credentials."""
    try:
        tree = yaml.safe_load(Store(run_dir).get(folder.CONFIG) or "{}")
    except yaml.YAMLError:
        tree = None
    if not isinstance(tree, dict):
        say(f"{run_dir / folder.CONFIG} is damaged, so that run's settings are left out.")
        return {}
    return dotted(redact_tree(tree))


def _keep_what_differs(of_runs: list[dict[str, Any]]) -> None:
    """A setting that only some runs have, such as one method's own, is compared among those."""
    for key in {key for settings in of_runs for key in settings}:
        first, *others = (it[key] for it in of_runs if key in it)
        is_own_choice = key.endswith("(eval)") and len(others) + 1 < len(of_runs)
        if all(it == first for it in others) and not is_own_choice:
            for settings in of_runs:
                settings.pop(key, None)
