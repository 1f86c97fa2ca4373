"""Keeps the backbone with the best score so far."""

import math
from collections.abc import Callable

from dist_ssl.console import say
from dist_ssl.evaluation.trained.export import as_safetensors
from dist_ssl.models.weights import Weights
from dist_ssl.runs import folder
from dist_ssl.runs.best import Best, find_best
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.scores import main_kind
from dist_ssl.storage.store import Store


def keep_if_best(store: Store, row: Row, scored_on: str, weights: Callable[[], Weights]) -> None:
    """The file itself holds the score to beat, so a kill cannot part the two. A tie keeps it."""
    # Features that are not finite all vote for one class, which can be a high score.
    if not (kind := main_kind(row)) or not math.isfinite(row["effective_rank"]):
        return
    name, best = find_best(store)
    if name is None:
        raise FileExistsError(f"{folder.BEST} and its second name are taken by other files")
    since = best.scored_since if best else 0
    if best and best.scored_on != scored_on:
        since, aside = row["step"], f"best-{best.step:08d}-{best.scored_on[:6]}.safetensors"
        store.put(aside, store.get(name) or b"")
        say(f"The evaluation has changed, so {name} starts afresh. The old one is {aside}.")
    elif best and best.score >= row[kind.key]:
        return
    elif not best and name != folder.BEST:
        say(f"{folder.BEST} is not this run's file, so the best backbone goes to {name}.")
    record = Best(row["step"], kind, row[kind.key], row[kind.error_key], scored_on, since)
    store.put(name, as_safetensors(weights(), **record.saved()))


def forget_best(store: Store) -> None:
    """For a run that starts again from nothing, perhaps with other settings."""
    name, best = find_best(store)
    if name and best:
        store.remove(name)
