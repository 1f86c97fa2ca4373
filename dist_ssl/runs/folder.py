"""Choosing a run's folder, and taking it over without harm to anything in it."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.config import text
from dist_ssl.config.changes import fixed_settings, may_resume
from dist_ssl.config.loading import RUNS_CONFIG, stored_config
from dist_ssl.config.schema import Config, Data
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints, metrics
from dist_ssl.runs.status import STATUS, read_status
from dist_ssl.storage.opening import open_store
from dist_ssl.storage.store import Store

CONFIG, BACKBONE, REPORT = RUNS_CONFIG, "backbone.safetensors", "report.html"
BEST, PICTURES, PROFILE, TENSORBOARD = "best.safetensors", "pictures", "profile", "tensorboard"
TEACHER_FEATURES, WANDB = "teacher-features", "wandb"
# The second is for a run folder in which the first is the user's own file.
BEST_NAMES = (BEST, "best.dist-ssl.safetensors")
LEASES = ".leases"
# Under this, a weights file has JSON on its backbone and preprocessing.
METADATA_KEY = "dist_ssl"
_OUR_FILES = (STATUS, CONFIG, BACKBONE, BEST, REPORT, metrics.NAME)
_OUR_NAMES = (*_OUR_FILES, PICTURES, PROFILE, checkpoints.FOLDER)
ALL_NAMES = (*_OUR_NAMES, *BEST_NAMES, TENSORBOARD, TEACHER_FEATURES, WANDB)
# The keys whose file has moved since a run stored its state, and is the same.
MovedFiles = Callable[[dict[str, Any]], Collection[str]]


def stored_state(store: Store) -> dict[str, Any] | None:
    """Of a checkpoint, or of a run's newest. A run that has none has only its `config`."""
    steps = reversed(checkpoints.saved(store))
    for checkpoint in (*(store.under(checkpoints.name_of(step)) for step in steps), store):
        with suppress(checkpoints.Damaged, OSError):
            return checkpoints.read(checkpoint, []).state
    with suppress(UserError):
        if read_status(store) and (content := store.get(CONFIG)):
            return {"config": text.read(content, CONFIG)}
    return None


def run_of(checkpoint: Path | str, settings: Data | None = None) -> Store | None:
    """None for a checkpoint that has been moved out of its run."""
    match = re.fullmatch(rf"(.+)/{checkpoints.FOLDER}/step-[^/]+", str(checkpoint))
    return open_store(match[1], settings) if match else None


def _defaults_of(config: Config, name: str, moved: MovedFiles) -> Iterator[tuple[str, Config]]:
    """The default folders whose run `config` may resume, each with that run's config.

    They are known by what they hold, since a release that adds a setting changes the hash.
    """
    methods = [meaning.method.name for meaning in config.meanings()]
    for path in sorted(glob.glob(glob.escape(os.path.abspath(f"runs/{name}-")) + "[0-9a-f]" * 10)):
        # What this release cannot read, such as a newer one's run, is not this command's run.
        with suppress(UserError, KeyError, TypeError):
            state = stored_state(open_store(_with_trial(path)))
            if state and state["config"]["method"]["name"] in methods:
                saved = stored_config(state["config"])
                if may_resume(saved, config, moved(state)):
                    yield path, saved


def earlier_default(config: Config, name: str, moved: MovedFiles) -> str | None:
    """The default folder of a run on these very paths.

    Looked for first, so that a lost shard or a new photo leads to a message, not to a fresh run.
    """
    sources = config.saved()["data"]["train"]
    found = _defaults_of(config, name, moved)
    return next((path for path, saved in found if saved.saved()["data"]["train"] == sources), None)


def new_default(config: Config, name: str, data_fingerprint: str, moved: MovedFiles) -> str:
    """That of a run on the same data at another place, if there is one."""
    ending = data_fingerprint[:4]
    same = (path for path, _ in _defaults_of(config, name, moved) if path.endswith(ending))
    fresh = f"runs/{name}-{digest_of(fixed_settings(config))[:6]}{ending}"
    return next(same, os.path.abspath(fresh))


def choose_run_dir(config: Config, default: Callable[[], str]) -> str:
    return _with_trial(config.run_dir or default())


def _with_trial(run_dir: str) -> str:
    """Each trial of a W&B sweep is a run of its own, even if two draw the same values."""
    trial = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return os.path.join(run_dir, trial) if trial and Path(run_dir).name != trial else run_dir


def check_outlives_container(run_dir: Path) -> None:
    """The image's entry point asks for this, by the environment."""
    if os.environ.get("DIST_SSL_NEEDS_MOUNT") != "1":
        return
    kinds = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, *_ = line.split()
        kinds[Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    real = run_dir.resolve()
    mount = next((path for path in (real, *real.parents) if path in kinds), Path("/"))
    if mount == Path("/") or kinds[mount] in ("tmpfs", "ramfs"):
        raise UserError(
            f"{run_dir} would vanish with this container, and every checkpoint with it. Mount a "
            "folder (docker run -v HOST_FOLDER:/runs) and set run_dir=/runs/NAME, or give a "
            "bucket: run_dir=s3://BUCKET/NAME."
        )


def check_is_free(store: Store) -> None:
    """Refuse a folder that is no run, and has files under a run's names."""
    if read_status(store) or store.holds(LEASES):
        return
    states = (
        f"{checkpoints.name_of(step)}/{checkpoints.STATE}" for step in checkpoints.saved(store)
    )
    there = {name.rstrip("/") for name in store.list()}
    taken = [name for name in _OUR_NAMES if name in there and store.holds(name)]
    if taken and not any(map(store.holds, states)):
        raise UserError(
            f"{store} is not a dist-ssl run, and a run would overwrite its {', '.join(taken)}. "
            "Choose another run_dir."
        )
