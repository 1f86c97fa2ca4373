"""What a run has come to: how its end compares with its start, and whether it was too short."""

import math
from collections.abc import Iterable
from typing import Any

from dist_ssl.config.schema import Config
from dist_ssl.console import counted
from dist_ssl.runs import folder
from dist_ssl.runs.best import find_best
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.scores import comparable
from dist_ssl.storage.opening import Folder

_ERRORS_OF_A_REAL_CHANGE = 2
_FEW_STEPS = 50


def too_short(config: Config, total_steps: int) -> str:
    """Empty unless the run has only a handful of steps, as a small folder gives by default."""
    if total_steps >= _FEW_STEPS:
        return ""
    way_out = "raise train.epochs, or lower train.batch_size"
    if config.train.steps:
        way_out = "raise train.steps"
    steps = counted(total_steps, "step")
    return f"This run has only {steps}. For a longer one, {way_out}."


def verdict(run_dir: Folder, rows: Iterable[Row], last_step: int | None = None) -> str:
    """Empty until there are two scores. `last_step` is that of `backbone.safetensors`, if any."""
    name, best = find_best(run_dir)
    since = best.scored_since if best else 0
    kind, scored = comparable(rows, since)
    if not kind or len(scored) < 2:
        return ""
    start, end = scored[0], scored[-1]
    change = end[kind.key] - start[kind.key]
    # Rows of format version 1 have no error, and that of a later one is close to theirs.
    errors: list[Any] = [row.get(kind.error_key, end.get(kind.error_key)) for row in (start, end)]
    error = None if None in errors else math.hypot(*errors)
    text = (
        f"{kind.title} went from {start[kind.key]:.1f}% at step {start['step']:,} to "
        f"{end[kind.key]:.1f}% at step {end['step']:,} ({change:+.1f}"
        f"{'' if error is None else f' ± {error:.1f}'} points): {_in_words(change, error)}."
    )
    if best and best.kind == kind and best.score > end[kind.key]:
        rival = folder.BACKBONE if end["step"] == last_step else f"step {end['step']:,}"
        text += f" {name} (step {best.step:,}, {best.score:.1f}%) is better than {rival}."
    if (of_teacher := end.get(f"teacher_{kind.key}")) is not None:
        text += f" The teacher has {of_teacher:.1f}%."
    return text


def _in_words(change: float, error: float | None) -> str:
    if not change:
        return "the same as at the start"
    is_noise = error is not None and abs(change) < _ERRORS_OF_A_REAL_CHANGE * error
    doubt = ", though by less than two standard errors" if is_noise else ""
    return f"{'better' if change > 0 else 'worse'} than the start{doubt}"
