"""Choosing a run's folder, and taking it over without harm to anything in it."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ssl.config import text
from dist_ssl.config.changes import fixed_settings, may_resume
from dist_ssl.config.loading import stored_config
from dist_ssl.config.schema import Config
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints, metrics
from dist_ssl.runs.status import LOCK, STATUS, Owner, read_status

CONFIG, BACKBONE, REPORT = "config.yaml", "backbone.safetensors", "report.html"
BEST, PICTURES, PROFILE, TENSORBOARD = "best.safetensors", "pictures", "profile", "tensorboard"
TEACHER_FEATURES, WANDB = "teacher-features", "wandb"
# The second is for a run folder in which the first is the user's own file.
BEST_NAMES = (BEST, "best.dist-ssl.safetensors")
READ_ON_A_RESUME = (metrics.NAME, *BEST_NAMES)
# Under this, a weights file has JSON on its backbone and preprocessing.
METADATA_KEY = "dist_ssl"
_OUR_FILES = (STATUS, CONFIG, BACKBONE, BEST, REPORT, metrics.NAME)
_OUR_NAMES = (*_OUR_FILES, PICTURES, PROFILE, checkpoints.FOLDER)


def stored_settings(path: Path) -> dict[str, Any] | None:
    """The saved config of a run folder or a checkpoint, if one can be read. Changes nothing."""
    for checkpoint in (*reversed(checkpoints.saved(path).values()), path):
        with suppress(checkpoints.Damaged, OSError):
            return checkpoints.read(checkpoint, []).state["config"]
    with suppress(UserError):
        return text.read_file(path / CONFIG) if read_status(path) else None
    return None


def _defaults_of(config: Config, name: str) -> Iterator[tuple[str, Config]]:
    """The default folders whose run `config` may resume, each with that run's config.

    They are known by what they hold, since a release that adds a setting changes the hash.
    """
    methods = [it.method.name for it in config.meanings()]
    for path in sorted(glob.glob(glob.escape(os.path.abspath(f"runs/{name}-")) + "[0-9a-f]" * 10)):
        # What this release cannot read, such as a newer one's run, is not this command's run.
        with suppress(UserError, KeyError, TypeError):
            tree = stored_settings(Path(_with_trial(path)))
            if tree and tree["method"]["name"] in methods:
                saved = stored_config(tree)
                if may_resume(saved, config):
                    yield path, saved


def earlier_default(config: Config, name: str) -> str | None:
    """The default folder of a run on these very paths.

    Looked for first, so that a lost shard or a new photo leads to a message, not to a fresh run.
    """
    sources = config.saved()["data"]["train"]
    found = _defaults_of(config, name)
    return next((path for path, saved in found if saved.saved()["data"]["train"] == sources), None)


def new_default(config: Config, name: str, data_fingerprint: str) -> str:
    """That of a run on the same data at another place, if there is one."""
    ending = data_fingerprint[:4]
    moved = (path for path, _ in _defaults_of(config, name) if path.endswith(ending))
    fresh = f"runs/{name}-{digest_of(fixed_settings(config))[:6]}{ending}"
    return next(moved, os.path.abspath(fresh))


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


def refuse_taken_names(run_dir: Path, holds: Callable[[str], bool]) -> None:
    if taken := list(filter(holds, _OUR_NAMES)):
        raise UserError(
            f"{run_dir} is not a dist-ssl run, and a run would overwrite its {', '.join(taken)}. "
            "Choose another run_dir."
        )


def check_is_free(run_dir: Path) -> None:
    check_outlives_container(run_dir)
    ours = read_status(run_dir) or any(
        (path / checkpoints.STATE).exists() for path in checkpoints.saved(run_dir).values()
    )
    if not ours:
        refuse_taken_names(run_dir, lambda name: os.path.lexists(run_dir / name))


def claim(run_dir: Path) -> Owner:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / LOCK).open("ab").close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error.strerror}. Choose another run_dir."
        ) from None
    return Owner(run_dir)
