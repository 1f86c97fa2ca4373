"""Which settings a run is tied to, and which may change between its launches."""

from typing import Any

from dist_ssl.config.schema import Config
from dist_ssl.errors import UserError

# The data set is compared by its content, so where it lies is free.
_FREE = (
    "run_dir",
    "data.",
    "checkpoint.",
    "eval.",
    "log.",
    "wandb.",
    "train.stop_at_step",
    "train.timeout",
    "train.compile",
)
_NOTED = ("data.skip_shards", "train.chunk_size", "train.precision")
_FREE_IN_A_BRANCH = ("optim.", "train.epochs", "train.steps", "train.branch_from", "model.init")


def flatten(config: Config) -> dict[str, Any]:
    """The saved form, under dotted keys."""
    flat = {}
    for name, value in config.saved().items():
        if isinstance(value, dict):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a resume refuses to change."""
    return {
        key: value
        for key, value in flatten(config).items()
        if key == "data.lanes" or not key.startswith(_FREE + _NOTED)
    }


def check_changes(saved: Config, wanted: Config, *, branch: bool) -> list[str]:
    """Refuse a change that would make this another run. Return lines on those worth noting."""
    before, after = flatten(saved), flatten(wanted)

    def describe(keys: list[str]) -> list[str]:
        return [
            f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
            for key in keys
            if before.get(key) != after.get(key)
        ]

    fixed = list(fixed_settings(saved) | fixed_settings(wanted))
    if branch:
        if refused := describe([key for key in fixed if not key.startswith(_FREE_IN_A_BRANCH)]):
            raise UserError(
                f"A branch may change only optim settings and the length: {'; '.join(refused)}. "
                "To start from the weights alone, use model.init."
            )
    elif refused := describe(fixed):
        raise UserError(
            f"{wanted.run_dir} holds a run with other settings: {'; '.join(refused)}. Restore "
            "them to resume, or choose a new run_dir (with train.branch_from to carry on from a "
            "checkpoint under other optim settings)."
        )
    return describe(list(_NOTED))
