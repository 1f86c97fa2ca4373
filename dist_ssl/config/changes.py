"""Which settings a run is tied to, and which may change between its launches."""

from typing import Any

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import dotted
from dist_ssl.errors import UserError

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
)
_FIXED_DATA = (
    *("data.lanes", "data.member", "data.pairs", "data.label_field"),
    *("data.bands", "data.value_range"),
)
_NOTED = ("data.skip_shards", "data.as_photos", "train.chunk_size", "train.precision")
_FREE_IN_A_BRANCH = ("optim.", "train.epochs", "train.steps", "train.branch_from", "model.init")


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


def is_fixed(key: str, *, branch: bool = False) -> bool:
    free = _FREE + _NOTED + (_FREE_IN_A_BRANCH if branch else ())
    return key in _FIXED_DATA or not key.startswith(free)


def may_resume(saved: Config, wanted: Config) -> bool:
    """Whether `wanted`'s command, in this or an earlier release, gives the run that was saved."""
    return any(not any(map(is_fixed, _changed(saved, it))) for it in wanted.meanings())


def as_begun(saved: Config, wanted: Config, *, branch: bool) -> tuple[Config, list[str]]:
    """`wanted` under the presets and defaults of the release that began `saved`, and log lines.

    That release is the newest of those under which the command comes nearest to `saved`.
    What the user sets is the same under all of them, so no change of theirs is hidden.
    """

    def distance(meaning: Config) -> tuple[int, ...]:
        keys = _changed(saved, meaning)
        return sum(is_fixed(it, branch=branch) for it in keys), sum(map(is_fixed, keys)), len(keys)

    begun = min(wanted.meanings(), key=distance)
    kept = [f"{key}={old!r} (now {new!r})" for key, (old, new) in _changed(begun, wanted).items()]
    line = f"Keeping the presets and defaults that this run began with: {'; '.join(kept)}."
    return begun, [line] if kept else []


def check_changes(saved: Config, wanted: Config, *, branch: bool) -> list[str]:
    """Refuse a change that would make this another run. Return lines on those worth noting."""
    lines = {
        key: f"{key} was {before!r} and is now {after!r}"
        for key, (before, after) in _changed(saved, wanted).items()
    }
    refused = "; ".join(line for key, line in lines.items() if is_fixed(key, branch=branch))
    if refused and branch:
        raise UserError(
            f"A branch may change only optim settings and the length: {refused}. "
            "To start from the weights alone, use model.init."
        )
    if refused:
        raise UserError(
            f"{wanted.run_dir} holds a run with other settings: {refused}. Restore "
            "them to resume, or choose a new run_dir (with train.branch_from to carry on from a "
            "checkpoint under other optim settings)."
        )
    return [lines[key] for key in _NOTED if key in lines]
