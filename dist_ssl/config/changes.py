"""Which settings a run is tied to, and which may change between its launches."""

import json
import re
import shlex
from collections.abc import Collection
from typing import Any

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import dotted
from dist_ssl.errors import UserError

# Trained weights know only the pixels that these gave.
PIXEL_SETTINGS = ("data.bands", "data.value_range", "data.no_data")
# The data set is compared by its content, so where it lies is free.
_FREE = (
    "run_dir",
    "data.",
    "checkpoint.",
    "eval.",
    "log.",
    "wandb.",
    "method.teacher_cache",
    "train.stop_at_step",
    "train.timeout",
    "train.compile",
    "train.replay",
    "model.grad_checkpointing",
)
_FIXED_DATA = (
    *("data.lanes", "data.member", "data.pairs", "data.label_field"),
    *("data.tile", "data.tile_stride", "data.tile_level", "data.keep_blank"),
    *("data.mask_field", "data.mask_classes"),
    *PIXEL_SETTINGS,
)
_NOTED = ("data.skip_shards", "data.as_photos", "train.chunk_size", "train.precision")
BRANCH, CONTINUATION = "train.branch_from", "train.continue_from"
TEACHER = "method.teacher"
# These are known by their content, so they may move.
MODEL_FILES = ("model.init", TEACHER, BRANCH, CONTINUATION)
# By the setting that starts a new run from a saved one: what else may change then.
_ALSO_FREE = {
    None: (),
    BRANCH: ("optim.", "train.epochs", "train.steps", BRANCH, CONTINUATION),
    CONTINUATION: ("optim.", "train.", "views.", "seed"),
}
# What the weights were built for.
_FIXED_IN_A_CONTINUATION = (
    *PIXEL_SETTINGS,
    *("views.size", "views.mean", "views.std", "views.colour"),
)


def flatten(config: Config) -> dict[str, Any]:
    """The saved form, under dotted keys."""
    return dotted(config.saved())


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a resume refuses to change."""
    return {key: value for key, value in flatten(config).items() if is_fixed(key)}


def _changed(saved: Config, wanted: Config) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(saved), flatten(wanted)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if _comparable(before.get(key)) != _comparable(after.get(key))
    }


def _comparable(value: Any) -> Any:
    """Version 0.1.0 saved a URL with what followed an apostrophe in its query."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return value.partition("'")[0] if isinstance(value, str) and is_url(value) else value


def is_fixed(key: str, start: str | None = None) -> bool:
    """`start` is BRANCH or CONTINUATION, or None for a resume."""
    always = _FIXED_IN_A_CONTINUATION if start == CONTINUATION else _FIXED_DATA
    return key in always or not key.startswith(_FREE + _NOTED + _ALSO_FREE[start])


def may_resume(saved: Config, wanted: Config, same: Collection[str] = ()) -> bool:
    """Whether `wanted`'s command, in this or an earlier release, gives the run that was saved.

    The settings in `same` name the same file as before, though in other words.
    """
    changes = (_changed(saved, meaning).keys() - same for meaning in wanted.meanings())
    return any(not any(map(is_fixed, keys)) for keys in changes)


def as_begun(saved: Config, wanted: Config, start: str | None = None) -> tuple[Config, list[str]]:
    """`wanted` under the presets and defaults of the release that began `saved`, and log lines.

    That release is the newest of those under which the command comes nearest to `saved`.
    What the user sets is the same under all of them, so no change of theirs is hidden.
    """

    def distance(meaning: Config) -> tuple[int, ...]:
        keys = _changed(saved, meaning)
        return sum(is_fixed(key, start) for key in keys), sum(map(is_fixed, keys)), len(keys)

    begun = min(wanted.meanings(), key=distance)
    kept = [f"{key}={old!r} (now {new!r})" for key, (old, new) in _changed(begun, wanted).items()]
    line = f"Keeping the presets and defaults that this run began with: {'; '.join(kept)}."
    return begun, [line] if kept else []


def check_changes(
    saved: Config, wanted: Config, start: str | None = None, same: Collection[str] = ()
) -> list[str]:
    """Refuse a change that would make this another run. Return lines on those worth noting."""
    lines = {}
    for key, (before, after) in _changed(saved, wanted).items():
        # The checkpoint gives the weights, so the user need not name the first ones again.
        is_spent = start and key.startswith("model.init") and not (after and wanted.was_chosen(key))
        if key not in same and not is_spent:
            lines[key] = f"{key} was {before!r} and is now {after!r}"
    refused = "; ".join(line for key, line in lines.items() if is_fixed(key, start))
    if not refused:
        return [lines[key] for key in _NOTED if key in lines]
    ways = [way for way in (BRANCH, CONTINUATION) if not any(is_fixed(key, way) for key in lines)]
    alone = "To start from the backbone's weights alone, use model.init."
    if start == BRANCH:
        way_out = f"To start again at step 0 with all its networks, use {CONTINUATION} instead."
        raise UserError(
            f"A branch may change only optim settings and the length: {refused}. "
            f"{way_out if ways else alone}"
        )
    if start == CONTINUATION:
        raise UserError(f"{start} keeps the model, the method and the pixels: {refused}. {alone}")
    way_out = f"Or choose a new run_dir. {alone}"
    if ways:
        how = "at its step" if ways[0] == BRANCH else "from step 0"
        way_out = (
            f"To go on {how} under the new ones, with its heads and teacher, in a new run_dir:\n"
            f"  {command_to_go_on(saved, wanted, ways[0])}"
        )
    raise UserError(
        f"{wanted.run_dir} holds a run with other settings: {refused}. Restore them to resume. "
        f"{way_out}"
    )


def command_to_go_on(saved: Config, wanted: Config, start: str) -> str:
    """That starts a new run with `wanted`'s settings from the one in its `run_dir`."""
    run_dir = wanted.run_dir
    settings = {"run_dir": f"{run_dir}-{'longer' if start == BRANCH else 'more'}", start: run_dir}
    for key, (_, value) in _changed(saved, wanted).items():
        if key not in (BRANCH, CONTINUATION):
            settings.setdefault(key, value)
    words = (f"{key}={_as_yaml(value)}" for key, value in settings.items())
    return shlex.join(["dist-ssl", "train", f"{run_dir}/config.yaml", *words])


def _as_yaml(value: Any) -> str:
    """With no quotes or brackets around a plain path, even as the one item of a list."""
    only = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_plain = isinstance(only, str) and re.fullmatch(r"(\w+:/)?/[\w./-]+", only)
    return only if is_plain else json.dumps(value, ensure_ascii=False)
