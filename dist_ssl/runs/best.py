"""Which file holds a run's best backbone, and what it records."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from dist_ssl.runs import folder
from dist_ssl.runs.metrics import read_rows
from dist_ssl.runs.scores import Kind, comparable, main_kind
from dist_ssl.storage.opening import Folder, open_store
from dist_ssl.storage.store import Store

# safetensors takes no longer header.
_MOST_HEADER_BYTES = 10**8


class Best(NamedTuple):
    """What the file records beside its preprocessing. It outlives rows that a resume drops."""

    step: int
    kind: Kind
    score: float
    error: float | None
    # Names the evaluation's data and settings, which a resume may change.
    scored_on: str
    # Scores from this step on can be compared.
    scored_since: int

    def row(self) -> dict[str, Any]:
        return {"step": self.step, self.kind.key: self.score, self.kind.error_key: self.error}

    def saved(self) -> dict[str, Any]:
        return self.row() | {"scored_on": self.scored_on, "scored_since": self.scored_since}


def our_metadata(store: Store, name: str) -> dict[str, Any] | None:
    """Of a safetensors file, from its header alone. Empty if it is not ours, None if absent."""
    if (start := store.get(name, 0, 8)) is None:
        return None
    if 0 < (length := int.from_bytes(start, "little")) <= _MOST_HEADER_BYTES:
        with suppress(KeyError, TypeError, ValueError):
            header = json.loads(store.get(name, 8, 8 + length) or "")
            return dict(json.loads(header["__metadata__"][folder.METADATA_KEY]))
    return {}


def find_best(run_dir: Folder) -> tuple[str | None, Best | None]:
    """Our file's name and record. With no such file, a name that is free, if any, and None."""
    store, free = open_store(run_dir), []
    for name in folder.BEST_NAMES:
        if (meta := our_metadata(store, name)) is None:
            free.append(name)
        elif kind := main_kind(meta):
            with suppress(KeyError):
                keys = (kind.key, kind.error_key, "scored_on", "scored_since")
                return name, Best(meta["step"], kind, *(meta[key] for key in keys))
    return next(iter(free), None), None


def better_than(run: Store, step: int) -> str | None:
    """Says so if the run has kept better weights than those of this step."""
    name, best = find_best(run)
    if not (name and best and best.step != step):
        return None
    _, rows = comparable(read_rows(run), best.scored_since)
    own = {row["step"]: row.get(best.kind.key) for row in rows}.get(step)
    if own is not None and own >= best.score:
        return None
    title = best.kind.in_text
    score = "" if own is None else f", with {title} {own:.1f}%"
    return (
        f"These are the weights of step {step:,}{score}. The run's best are of step "
        f"{best.step:,}, with {title} {best.score:.1f}%. For those, give {run.place(name)} "
        "as the model."
    )
